"""Reads the size of everything that could grow. A series' name ends in its unit."""

import os
import sqlite3
from contextlib import closing, suppress

import psutil
import psycopg

from tests.soak.judge import RECORDS


def of_processes(pids):
    """Return the series, and the ids of those processes that are alive."""
    series, alive = {}, {}
    for name, pid in pids.items():
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                continue
            series[f"{name} memory"] = _own_memory(process)
            series[f"{name} descriptors"] = process.num_fds()
            series[f"{name} threads"] = process.num_threads()
            children = [child for child in process.children() if child.pid not in pids.values()]
            series[f"{name} children"] = len(children)
            series[f"{name} child-memory"] = sum(map(_own_memory, children))
            alive[name] = pid
    return series, alive


def _own_memory(process):
    """Without mapped files, whose pages come and go with the machine's other work."""
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_info()
        return memory.rss - memory.shared
    return 0


def of_folder(name, folder):
    size = entries = 0
    for parent, folders, files in os.walk(folder):
        entries += len(folders) + len(files)
        for file in files:
            with suppress(FileNotFoundError):
                size += os.lstat(os.path.join(parent, file)).st_size
    return {f"{name} bytes": size, f"{name} entries": entries}


def of_ledger(mesh):
    if url := mesh.env.get("BERTH_LEDGER"):
        with psycopg.connect(url, autocommit=True) as connection:
            sizes = connection.execute("SELECT relname, pg_total_relation_size(relid) FROM pg_stat_user_tables")
            sizes = dict(sizes.fetchall())
            return _of_tables(connection, sizes, sum(sizes.values()))
    file = mesh.state_dir / "ledger.db"
    with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=60)) as connection:
        sizes = connection.execute(
            "SELECT tbl_name, sum(pgsize) FROM dbstat JOIN sqlite_schema USING (name) GROUP BY tbl_name"
        ).fetchall()
        (total,) = connection.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()
        ahead = {"ledger write-ahead log bytes": os.path.getsize(f"{file}-wal")}
        return _of_tables(connection, dict(sizes), total) | ahead


def _of_tables(connection, sizes, total):
    rows = {f"table {name} rows": connection.execute(f'SELECT count(*) FROM "{name}"').fetchone()[0] for name in sizes}
    records = sum(sizes[table] for table in RECORDS)
    return rows | {"ledger records bytes": records, "ledger less records bytes": total - records}
