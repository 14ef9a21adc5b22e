"""The ledger's tables. Once a version is released its statements never change: a new version is added after it."""

from collections.abc import Collection, Mapping
from enum import IntEnum

from berth_core.errors import InputError
from berth_ledger.db import accounts
from berth_ledger.db.database import Transaction

# A run's id is its job's id times this, plus its number. A job's runs are thus found with no further index.
RUNS_PER_JOB = 2**20
MAX_RUNS = 1_000_000  # After this many, a job is not queued again by itself.


class Kind(IntEnum):
    JOB = 0
    MEMBER = 1
    INDEXED_MEMBER = 2
    GROUP = 3


class Stopping(IntEnum):
    """Who has asked for a job or a group to end. A retry sets it back to 0."""

    BY_USER = 1
    BY_BERTH = 2
    BY_DEPENDENCY = 3  # Its condition cannot be met. A retry up the line brings it back.
    ON_SUCCESS = 9  # A group that has met its successPolicy.


class Gate(IntEnum):
    OPEN = 0
    BY_GROUP = 1
    BLOCKED = 2  # It waits for other jobs or is suspended, so its group must not release it.


class Waits:
    """The bits of `jobs.waits`, as plain numbers since an IntFlag is slow. Most jobs have none."""

    AWAITED = 1  # A condition names it, or one of its members.
    PAIRED = 2  # A member of a sweep that another follows through EACH.
    DEPENDENT = 4  # It has conditions.
    WAITING = 8  # They are not met yet. This is up to date only while it is queued.
    SUSPENDED = 16


BLOCKED = Waits.WAITING | Waits.SUSPENDED


def is_needed(top: str) -> str:
    """Return SQL that says whether an unfinished job depends on the job or group in the row with this name."""
    edges = "SELECT 1 FROM edges e WHERE (SELECT d.finished_at IS NULL FROM jobs d WHERE d.id = e.job_id) AND"
    return f"""({top}.waits & {Waits.AWAITED} != 0 AND coalesce(({edges} e.upstream_id = {top}.id LIMIT 1),
    ({edges} e.group_id = {top}.id LIMIT 1)) IS NOT NULL)"""


def job_column(name: str) -> str:
    """A gated job is queued, but kept out of its pool's queue. The column is `held`, unrelated to holds."""
    return "held" if name == "gated" else name


SQLITE_TYPES = {
    "key": "INTEGER PRIMARY KEY",
    "bytes": "BLOB",
    "time": "REAL",
    "roomy": "",
    "sorted": "TEXT",
    "clustered": "WITHOUT ROWID",
    "random": "lower(hex(randomblob(16)))",
}
POSTGRES_TYPES = {
    "key": "BIGINT PRIMARY KEY",
    "bytes": "BYTEA",
    "time": "DOUBLE PRECISION",
    "sorted": 'TEXT COLLATE "C"',  # In Python's order.
    "clustered": "",
    "random": "replace(gen_random_uuid()::text, '-', '')",
    "roomy": "WITH (fillfactor = 45)",  # A row's next version fits on its page, so the indexes need no change.
}

_VERSION_1 = """
CREATE TABLE counters (name TEXT PRIMARY KEY, value BIGINT NOT NULL);
INSERT INTO counters VALUES ('format', 0), ('job', 0), ('template', 0), ('event', 0), ('hold', 0), ('plan', 0),
    ('retry', 0);

CREATE TABLE templates (
    id {key},
    digest {bytes} NOT NULL UNIQUE,
    pod {bytes} NOT NULL,
    shape {bytes} NOT NULL,
    priority INTEGER NOT NULL,
    retries INTEGER NOT NULL
);

CREATE TABLE jobs (
    id {key},
    name TEXT NOT NULL,
    owner TEXT NOT NULL,
    pool TEXT NOT NULL,
    template_id BIGINT NOT NULL,
    state INTEGER NOT NULL DEFAULT 1,
    runs INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,
    not_before {time} NOT NULL DEFAULT 0,
    submitted_at {time} NOT NULL,
    finished_at {time},
    cancelled_at {time},
    cancelled_by TEXT,
    cancel_reason TEXT,
    message TEXT,
    traceparent TEXT,
    stopping INTEGER NOT NULL DEFAULT 0,
    kind INTEGER NOT NULL DEFAULT 0,
    held INTEGER NOT NULL DEFAULT 0,
    group_id BIGINT,
    member_index INTEGER,
    submitted_with TEXT,
    cancelled_with TEXT
) {roomy};
CREATE INDEX jobs_finished ON jobs (finished_at) WHERE finished_at IS NOT NULL AND group_id IS NULL;
CREATE INDEX jobs_released ON jobs (pool, id) WHERE finished_at IS NULL AND held = 0;
CREATE INDEX members_unfinished ON jobs (group_id, held, id) WHERE group_id IS NOT NULL AND finished_at IS NULL;

CREATE TABLE job_groups (
    id {key},
    plan TEXT NOT NULL,
    first_member BIGINT NOT NULL,
    failed_runs BIGINT NOT NULL DEFAULT 0,
    failed_members INTEGER NOT NULL DEFAULT 0,
    deadline_at {time}
);
CREATE INDEX group_deadlines ON job_groups (deadline_at) WHERE deadline_at IS NOT NULL;

CREATE TABLE runs (
    id {key},
    cluster TEXT NOT NULL,
    node TEXT NOT NULL,
    uid TEXT NOT NULL,
    phase INTEGER NOT NULL DEFAULT 1,
    stop_reason INTEGER,
    recorded_at {time} NOT NULL,
    placed_at {time},
    started_at {time},
    ended_at {time},
    end_reason INTEGER,
    exit_code INTEGER,
    message TEXT
);
CREATE INDEX runs_open ON runs (cluster) WHERE ended_at IS NULL;
CREATE INDEX runs_unsettled ON runs (cluster) WHERE ended_at IS NULL AND (placed_at IS NULL OR stop_reason IS NOT NULL);

CREATE TABLE events (id {key}, kind INTEGER NOT NULL, job_ids {bytes} NOT NULL, happened_at {time} NOT NULL);

CREATE TABLE requests (
    owner TEXT NOT NULL,
    request_id TEXT NOT NULL,
    digest {bytes} NOT NULL,
    first_id BIGINT NOT NULL,
    id_count INTEGER NOT NULL,
    received_at {time} NOT NULL,
    PRIMARY KEY (owner, request_id)
);

CREATE TABLE leases (
    name TEXT PRIMARY KEY,
    seat TEXT NOT NULL,
    holder TEXT NOT NULL,
    fence BIGINT NOT NULL,
    expires_at {time} NOT NULL
);

CREATE TABLE clusters (
    name TEXT PRIMARY KEY,
    incarnation BIGINT NOT NULL,
    store_id TEXT NOT NULL,
    abilities TEXT NOT NULL
);

CREATE TABLE cordons (cluster TEXT NOT NULL, node TEXT NOT NULL, PRIMARY KEY (cluster, node));

CREATE TABLE given_up (cluster TEXT NOT NULL, uid TEXT NOT NULL, job_id BIGINT NOT NULL, PRIMARY KEY (cluster, uid));

CREATE TABLE pools (
    name TEXT PRIMARY KEY,
    purpose TEXT NOT NULL,
    dru_mode TEXT NOT NULL,
    is_default INTEGER NOT NULL,
    state INTEGER NOT NULL DEFAULT 1,
    has_quotas INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE limits (
    kind INTEGER NOT NULL,
    pool TEXT NOT NULL,
    owner TEXT NOT NULL,
    amounts TEXT NOT NULL,
    reason TEXT NOT NULL,
    changed_by TEXT NOT NULL,
    changed_at {time} NOT NULL,
    PRIMARY KEY (kind, pool, owner)
);

CREATE TABLE usage (pool TEXT NOT NULL, owner TEXT NOT NULL, amounts TEXT NOT NULL, PRIMARY KEY (pool, owner));

CREATE TABLE holds (
    job_id {key},
    holder_id BIGINT NOT NULL,
    kind INTEGER NOT NULL,
    pool TEXT NOT NULL,
    cluster TEXT NOT NULL,
    node TEXT NOT NULL,
    made_at {time} NOT NULL
);

CREATE TABLE plans (
    id {key},
    cluster TEXT NOT NULL,
    draft TEXT NOT NULL,
    details {bytes} NOT NULL,
    state INTEGER NOT NULL DEFAULT 1,
    outcome INTEGER,
    reason TEXT NOT NULL DEFAULT '',
    streaming INTEGER NOT NULL DEFAULT 0,
    created_at {time} NOT NULL,
    applied_by TEXT NOT NULL DEFAULT '',
    applied_at {time},
    finished_at {time},
    traceparent TEXT NOT NULL DEFAULT '',
    version BIGINT NOT NULL DEFAULT 1
);
CREATE INDEX plans_active ON plans (id) WHERE applied_at IS NOT NULL AND finished_at IS NULL;

CREATE TABLE moves (
    plan_id BIGINT NOT NULL,
    number INTEGER NOT NULL,
    pod TEXT NOT NULL,
    workload TEXT NOT NULL,
    source TEXT NOT NULL,
    target TEXT NOT NULL,
    uid TEXT NOT NULL,
    job_id BIGINT NOT NULL,
    batch INTEGER NOT NULL,
    ring INTEGER NOT NULL,
    state INTEGER NOT NULL DEFAULT 1,
    message TEXT NOT NULL DEFAULT '',
    run_number INTEGER,
    started_at {time},
    finished_at {time},
    PRIMARY KEY (plan_id, number)
);
CREATE INDEX moves_under_way ON moves (plan_id) WHERE state = 2;

CREATE TABLE scale_groups (name TEXT PRIMARY KEY, rule TEXT, changed_by TEXT, history TEXT, report TEXT);

CREATE TABLE tokens (
    digest {bytes} PRIMARY KEY,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    admin INTEGER NOT NULL,
    created_by TEXT NOT NULL,
    created_at {time} NOT NULL,
    expires_at {time},
    revoked_at {time},
    UNIQUE (owner, name)
)
"""

_VERSION_2 = """
CREATE TABLE identity (id TEXT PRIMARY KEY);
INSERT INTO identity VALUES ({random});

CREATE TABLE adoptions (cluster TEXT PRIMARY KEY, owner TEXT NOT NULL, expires_at {time} NOT NULL);

ALTER TABLE limits ADD COLUMN origins TEXT;

CREATE TABLE job_counts (
    owner TEXT NOT NULL,
    pool TEXT NOT NULL,
    unfinished BIGINT NOT NULL,
    PRIMARY KEY (owner, pool)
);
INSERT INTO job_counts SELECT owner, pool, sum(CASE WHEN finished_at IS NULL AND kind != 3 THEN 1 ELSE 0 END)
    FROM jobs GROUP BY owner, pool;

ALTER TABLE requests ADD COLUMN resume_at BIGINT;

CREATE TABLE grid_pieces (
    group_id BIGINT NOT NULL,
    number INTEGER NOT NULL,
    cells {bytes} NOT NULL,
    PRIMARY KEY (group_id, number)
);

CREATE TABLE traces (id {key}, steps BIGINT NOT NULL, since {time} NOT NULL);

CREATE TABLE cancelling_groups (id {key});

ALTER TABLE job_groups ADD COLUMN successes TEXT;

CREATE TABLE store_users (
    owner TEXT PRIMARY KEY,
    used BIGINT NOT NULL,
    losses BIGINT NOT NULL DEFAULT 0,
    log_bytes BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE chunks (
    owner TEXT NOT NULL,
    digest TEXT NOT NULL,
    size INTEGER NOT NULL,
    blob TEXT NOT NULL,
    losses BIGINT NOT NULL DEFAULT 0,
    uses BIGINT NOT NULL DEFAULT 0,
    promises BIGINT NOT NULL DEFAULT 0,
    kept_until {time} NOT NULL DEFAULT 0,
    PRIMARY KEY (owner, digest)
);
CREATE INDEX chunks_unused ON chunks (kept_until) WHERE uses = 0;

CREATE TABLE loose_blobs (blob TEXT PRIMARY KEY, due_at {time} NOT NULL);
CREATE INDEX loose_blobs_due ON loose_blobs (due_at);

INSERT INTO counters VALUES ('archive', 0);
CREATE TABLE archives (
    id {key},
    owner TEXT NOT NULL,
    digest TEXT,
    size BIGINT,
    file_count BIGINT,
    uses BIGINT NOT NULL DEFAULT 0,
    kept_until {time} NOT NULL DEFAULT 0,
    UNIQUE (owner, digest)
);
CREATE INDEX archives_unused ON archives (kept_until) WHERE uses = 0;

CREATE TABLE archive_chunks (archive_id BIGINT NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (archive_id, digest));

CREATE TABLE job_files (
    job_id BIGINT NOT NULL,
    role INTEGER NOT NULL,
    name TEXT NOT NULL,
    archive_id BIGINT,
    run INTEGER,
    kept_from {time},
    PRIMARY KEY (job_id, role, name)
);
CREATE INDEX job_files_expiring ON job_files (kept_from) WHERE kept_from IS NOT NULL;
CREATE INDEX job_files_by_archive ON job_files (archive_id) WHERE archive_id IS NOT NULL;

CREATE TABLE job_inputs (
    job_id BIGINT NOT NULL,
    name TEXT NOT NULL,
    source_id BIGINT NOT NULL,
    by_index INTEGER NOT NULL,
    PRIMARY KEY (job_id, name)
);

CREATE TABLE expired_members (last_id {key}, first_id BIGINT NOT NULL);

ALTER TABLE runs ADD COLUMN cpu_seconds {time};
ALTER TABLE runs ADD COLUMN peak_memory_bytes BIGINT;
ALTER TABLE runs ADD COLUMN peak_gpu_memory_bytes BIGINT;
ALTER TABLE runs ADD COLUMN use_is_sampled INTEGER;

ALTER TABLE templates ADD COLUMN at_most_once INTEGER NOT NULL DEFAULT 0;

CREATE TABLE log_sources (cluster TEXT PRIMARY KEY);
CREATE TABLE unstored_logs (id {key}, cluster TEXT NOT NULL, node TEXT NOT NULL);
CREATE INDEX unstored_logs_by_node ON unstored_logs (cluster, node);
CREATE TABLE stored_logs (
    id {key},
    blob_id BIGINT NOT NULL,
    start BIGINT NOT NULL,
    size BIGINT NOT NULL,
    dropped BIGINT NOT NULL
);
CREATE INDEX stored_logs_by_blob ON stored_logs (blob_id);
CREATE TABLE log_blobs (id {key}, owner TEXT NOT NULL, size BIGINT NOT NULL, check_at {time});
CREATE INDEX log_blobs_to_check ON log_blobs (check_at) WHERE check_at IS NOT NULL;
CREATE INDEX log_blobs_by_owner ON log_blobs (owner, id);

CREATE TABLE job_blocks (
    id {key},
    marked_at {time} NOT NULL,
    earliest {time},
    latest {time},
    states TEXT,
    owners TEXT,
    pools TEXT,
    clusters TEXT,
    nodes TEXT,
    first_failure BIGINT,
    counts TEXT,
    labels TEXT,
    stems TEXT,
    names TEXT
);

ALTER TABLE jobs ADD COLUMN waits INTEGER NOT NULL DEFAULT 0;
INSERT INTO counters VALUES ('condition', 0);
CREATE TABLE conditions (
    id {key},
    job_id BIGINT NOT NULL,
    kind INTEGER NOT NULL,
    total INTEGER NOT NULL,
    unfinished INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    cancelled INTEGER NOT NULL,
    sweep_id BIGINT,
    shift BIGINT
) {roomy};
CREATE INDEX conditions_by_job ON conditions (job_id);
CREATE INDEX conditions_by_sweep ON conditions (sweep_id) WHERE sweep_id IS NOT NULL;
CREATE TABLE edges (
    upstream_id BIGINT NOT NULL,
    condition_id BIGINT NOT NULL,
    job_id BIGINT NOT NULL,
    group_id BIGINT,
    PRIMARY KEY (upstream_id, condition_id)
);
CREATE INDEX edges_by_condition ON edges (condition_id, upstream_id);
CREATE INDEX edges_by_group ON edges (group_id) WHERE group_id IS NOT NULL;

CREATE TABLE job_changes (
    job_id BIGINT NOT NULL,
    number BIGINT NOT NULL,
    changed_by TEXT NOT NULL,
    changed_with TEXT NOT NULL,
    person TEXT NOT NULL,
    call_id TEXT NOT NULL,
    changed_at {time} NOT NULL,
    differences TEXT NOT NULL,
    PRIMARY KEY (job_id, number)
);
ALTER TABLE templates ADD COLUMN chosen_at BIGINT NOT NULL DEFAULT 0;

ALTER TABLE jobs ADD COLUMN submitted_by TEXT;
ALTER TABLE jobs ADD COLUMN retried_by TEXT;
ALTER TABLE jobs ADD COLUMN cancelled_person TEXT;

ALTER TABLE pools ADD COLUMN half_life {time};
CREATE TABLE past_usage (pool TEXT NOT NULL, owner TEXT NOT NULL, record TEXT NOT NULL, PRIMARY KEY (pool, owner));

CREATE TABLE invitations (
    cluster TEXT PRIMARY KEY,
    labels TEXT NOT NULL,
    pool TEXT NOT NULL,
    digest {bytes} NOT NULL UNIQUE,
    invited_by TEXT NOT NULL,
    expires_at {time} NOT NULL,
    used_at {time},
    revoked_at {time}
);
CREATE TABLE cluster_certificates (
    digest {bytes} PRIMARY KEY,
    cluster TEXT NOT NULL,
    chain {bytes} NOT NULL,
    issued_at {time} NOT NULL
);
CREATE TABLE lanes (
    cluster TEXT NOT NULL,
    lane INTEGER NOT NULL,
    gateway TEXT NOT NULL,
    incarnation BIGINT NOT NULL,
    session TEXT NOT NULL,
    PRIMARY KEY (cluster, lane)
);

INSERT INTO counters VALUES ('audit', 0);
CREATE TABLE audit (
    id {key},
    happened_at {time} NOT NULL,
    owner TEXT NOT NULL,
    person TEXT NOT NULL,
    token TEXT NOT NULL,
    acting_for TEXT NOT NULL,
    reason TEXT NOT NULL,
    action TEXT NOT NULL,
    target TEXT NOT NULL,
    old_values TEXT NOT NULL,
    new_values TEXT NOT NULL,
    once {bytes} UNIQUE
);
CREATE INDEX audit_by_time ON audit (happened_at, id);

CREATE TABLE accounts (
    label {sorted} NOT NULL,
    grain INTEGER NOT NULL,
    day BIGINT NOT NULL,
    owner {sorted} NOT NULL,
    person {sorted} NOT NULL,
    pool {sorted} NOT NULL,
    cluster {sorted} NOT NULL,
    value {sorted} NOT NULL,
    cpu {time} NOT NULL,
    gpu {time} NOT NULL,
    memory {time} NOT NULL,
    used_cpu {time} NOT NULL,
    used_cpu_of {time} NOT NULL,
    peak_memory {time} NOT NULL,
    peak_memory_of {time} NOT NULL,
    PRIMARY KEY (label, grain, day, owner, person, pool, cluster, value)
) {clustered};
CREATE TABLE account_labels (day BIGINT NOT NULL, owner TEXT NOT NULL, labels TEXT NOT NULL, PRIMARY KEY (day, owner));

CREATE TABLE store_mark (id TEXT PRIMARY KEY, place TEXT NOT NULL)
"""

MIGRATIONS = [_VERSION_1, _VERSION_2]
VERSION = len(MIGRATIONS)


def stored_version(transaction: Transaction, tables: Collection[str], where: str) -> int:
    """Return the format of a database with these tables: 0 if it is empty. Refuse one that this Berth cannot read."""
    if not tables:
        return 0
    version = transaction.value("SELECT value FROM counters WHERE name = 'format'") if "counters" in tables else None
    if version is None:
        raise InputError(f"{where} holds tables that are not a Berth ledger's. It was not changed; use an empty one.")
    if version > VERSION:
        raise InputError(
            f"the ledger {where} has format {version}, and this Berth reads formats up to {VERSION}. "
            "It was not changed; upgrade Berth."
        )
    return int(version)


def migrate(transaction: Transaction, version: int, types: Mapping[str, str]) -> None:
    for migration in MIGRATIONS[version:]:
        for statement in migration.format_map(types).split(";"):
            transaction.execute(statement)
    if version == 1:
        _fill_accounts(transaction)
    transaction.execute("UPDATE counters SET value = ? WHERE name = 'format'", len(MIGRATIONS))


def _fill_accounts(transaction: Transaction) -> None:
    """Format 1 kept no accounts. Its open runs are added as they end."""
    sql = f"""SELECT r.id, j.owner, NULL, j.pool, r.cluster, j.template_id, r.recorded_at, r.started_at, r.ended_at,
    NULL, NULL FROM runs r JOIN jobs j ON j.id = r.id / {RUNS_PER_JOB}
    WHERE r.id > ? AND r.started_at IS NOT NULL AND r.ended_at IS NOT NULL ORDER BY r.id LIMIT 20000"""
    last = 0
    while rows := transaction.query(sql, last):
        accounts.add(transaction, [row[1:] for row in rows])
        last = rows[-1][0]
