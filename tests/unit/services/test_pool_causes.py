"""How one explanation comes to stand for many jobs."""

import asyncio
import random
from collections import Counter

from berth_api.v1 import submit_pb2 as pb
from berth_submit.api.explain.pool import stretches


def examine(reasons, may_differ=True, most_questions=1000):
    asked = []

    async def ask(job_id):
        asked.append(job_id)
        return pb.ExplainJobResponse(reason=reasons[job_id])

    found = asyncio.run(stretches(range(len(reasons)), ask, may_differ, lambda: len(asked) >= most_questions))
    counts = Counter()
    for each in found:
        assert reasons[each.first_id] == each.why.reason
        counts[each.why.reason] += each.size
    return counts, len(asked)


def test_jobs_that_have_started_or_are_over_quota_are_counted_exactly_with_few_questions():
    rng = random.Random(1)
    for _ in range(100):
        reasons = [pb.WAIT_REASON_UNSPECIFIED] * rng.choice([0, 1, 70])
        reasons += [pb.WAIT_REASON_NO_ROOM] * rng.choice([1, 2, rng.randrange(1, 4000)])
        reasons += [pb.WAIT_REASON_QUOTA] * rng.choice([0, 1, rng.randrange(4000)])
        counts, questions = examine(reasons)
        assert counts == Counter(reasons)
        assert questions <= 28


def test_without_quotas_one_question_is_enough():
    assert examine([pb.WAIT_REASON_NO_ROOM] * 500, may_differ=False) == ({pb.WAIT_REASON_NO_ROOM: 500}, 1)


def test_when_time_runs_out_no_job_gets_a_cause_by_guess():
    counts, questions = examine([pb.WAIT_REASON_NO_ROOM] * 700 + [pb.WAIT_REASON_QUOTA] * 301, most_questions=4)
    assert (counts, questions) == ({pb.WAIT_REASON_NO_ROOM: 501, pb.WAIT_REASON_QUOTA: 251}, 4)
