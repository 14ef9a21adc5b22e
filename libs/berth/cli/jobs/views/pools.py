"""Shows why a pool's jobs wait."""

from typing import TYPE_CHECKING

from berth.cli.output import harmless, print_table

if TYPE_CHECKING:
    from berth import PoolExplanation


def print_causes(found: "PoolExplanation") -> None:
    jobs = "1 job waits" if found.waiting == 1 else f"{found.waiting:,} jobs wait" if found.waiting else "no job waits"
    print(harmless(f'{jobs} in the pool "{found.pool}"'))
    rows: list[tuple[object, ...]] = [
        (f"{cause.count:,}", cause.reason, cause.examples[0].job_id, cause.summary) for cause in found.causes
    ]
    if found.unexamined:
        words = 'there was no time for these, the least common kinds; "berth why ID" explains any'
        rows.append((f"{found.unexamined:,}", "unexamined", None, words))
    if rows:
        print()
        print_table(("JOBS", "CAUSE", "EXAMPLE", "MEANING"), rows)
    for cause in found.causes:
        print("\n" + harmless(f"{cause.reason}: {cause.remedy}"))
        for example in cause.examples:
            more = f", and {example.count - 1:,} more like it" if example.count > 1 else ""
            print(harmless(f"  job {example.job_id} of {example.user}{more}: {example.summary}"))
            if example.remedy and example.remedy != cause.remedy:
                print(harmless(f"    {example.remedy}"))
