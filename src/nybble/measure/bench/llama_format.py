"""llama-bench's tests, and its five forms of output."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from nybble.measure.bench.case import Workload
from nybble.measure.bench.outputs import inert

Row = Mapping[str, Any]

# All of its columns in its order, since scripts also pick them by position.
_COLUMNS = """
    build_commit build_number cpu_info gpu_info backends model_filename model_type model_size
    model_n_params n_batch n_ubatch n_threads cpu_mask cpu_strict poll type_k type_v n_gpu_layers
    n_cpu_moe split_mode main_gpu no_kv_offload flash_attn devices tensor_split
    tensor_buft_overrides load_mode lazy_mode embeddings no_op_offload no_host repack fit_target
    fit_min_ctx n_prompt n_gen n_depth test_time avg_ns stddev_ns avg_ts stddev_ts
"""
COLUMNS = tuple(_COLUMNS.split())
_SQL_TYPES = {str: " TEXT", int: " INTEGER", float: " REAL"}
_LEFT = ("model", "backend")
_WIDTHS = {"model": 30, "size": 10, "params": 10, "backend": 10, "test": 15, "t/s": 20}


def workload(n_prompt: int, n_gen: int, depth: int) -> Workload:
    """Each of `n_gen` is a step, so the token that comes with the prompt is not one of them."""
    return Workload(n_prompt, n_gen + bool(n_prompt and n_gen), depth=depth)


def name_test(n_prompt: int, n_gen: int, depth: int) -> str:
    parts = [f"{kind}{count}" for kind, count in (("pp", n_prompt), ("tg", n_gen)) if count]
    return "+".join(parts) + (f" @ d{depth}" if depth else "")


def make_row(facts: Row, seconds: Sequence[float]) -> Row:
    """Columns that `facts` lacks are settings that only llama.cpp has, and are null."""
    times = [round(each * 1e9) for each in seconds]
    rates = [1e9 * (facts["n_prompt"] + facts["n_gen"]) / each for each in times]
    return {
        **dict.fromkeys(COLUMNS),
        **facts,
        "avg_ns": round(fmean(times)),
        "stddev_ns": round(_deviation(times)),
        "avg_ts": round(fmean(rates), 6),
        "stddev_ts": round(_deviation(rates), 6),
        "samples_ns": times,
        "samples_ts": [round(rate, 6) for rate in rates],
    }


def render(rows: Iterable[Row], form: str) -> Iterator[str]:
    """Lines without their ends. Except in JSON, each row's come as soon as it does."""
    if form == "json":
        yield json.dumps(list(rows), indent=2)
    elif form == "jsonl":
        yield from map(json.dumps, rows)
    else:
        yield from {"md": _markdown, "csv": _csv, "sql": _sql}[form](rows)


def show_parameters(count: int) -> str:
    return f"{count / 1e6:.2f} M" if count < 10**9 else f"{count / 1e9:.2f} B"


def _deviation(values: Sequence[float]) -> float:
    return stdev(values) if len(values) > 1 else 0.0


def _quote(value: object, mark: str) -> str:
    return mark + str(value).replace(mark, 2 * mark) + mark


def _csv(rows: Iterable[Row]) -> Iterator[str]:
    for index, row in enumerate(rows):
        if not index:
            yield ",".join(COLUMNS)
        cells = ("" if row[key] is None else inert(row[key]) for key in COLUMNS)
        yield ",".join(_quote(cell, '"') for cell in cells)


def _sql(rows: Iterable[Row]) -> Iterator[str]:
    for index, row in enumerate(rows):
        if not index:
            columns = ",\n".join(f"  {key}{_SQL_TYPES.get(type(row[key]), '')}" for key in COLUMNS)
            yield f"CREATE TABLE IF NOT EXISTS llama_bench (\n{columns}\n);\n"
        values = ("NULL" if row[key] is None else _quote(row[key], "'") for key in COLUMNS)
        yield f"INSERT INTO llama_bench ({', '.join(COLUMNS)}) VALUES ({', '.join(values)});"


def _markdown(rows: Iterable[Row]) -> Iterator[str]:
    for index, row in enumerate(rows):
        cells = _cells(row)
        if not index:
            yield _table_line({name: name for name in cells})
            rules = {name: "-" * (_width(name) - 1) + ":-"[name in _LEFT] for name in cells}
            yield _table_line(rules)
        yield _table_line(cells)


def _cells(row: Row) -> dict[str, str]:
    size = row["model_size"]
    cells = {
        "model": " ".join(row["model_type"].replace("|", "\\|").splitlines()),
        "size": f"{size / 2**20:.2f} MiB" if size < 2**30 else f"{size / 2**30:.2f} GiB",
        "params": show_parameters(row["model_n_params"]),
        "backend": row["backends"],
    }
    if row["backends"] != "CPU":
        cells["ngl"] = str(row["n_gpu_layers"])
    if row["n_cpu_moe"]:
        cells["n_cpu_moe"] = str(row["n_cpu_moe"])
    cells["threads"] = str(row["n_threads"])
    if row["type_k"] != "f16":
        cells |= {"type_k": row["type_k"], "type_v": row["type_v"]}
    cells["test"] = name_test(row["n_prompt"], row["n_gen"], row["n_depth"])
    cells["t/s"] = f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}"
    return cells


def _width(name: str) -> int:
    return _WIDTHS.get(name, len(name))


def _table_line(cells: Mapping[str, str]) -> str:
    padded = (
        (text.ljust if name in _LEFT else text.rjust)(_width(name)) for name, text in cells.items()
    )
    return f"| {' | '.join(padded)} |"
