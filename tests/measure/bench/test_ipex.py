import csv

import pytest
from support import outside
from support.tiny import tiny_llama

from nybble import NybbleError
from nybble.measure.bench.ipex import read_config

COLUMNS = (
    ",model,1st token avg latency (ms),2+ avg latency (ms/token),encoder time (ms),"
    "input/output tokens,batch_size,actual input/output tokens,num_beams,low_bit,cpu_embedding,"
    "model loading time (s),peak mem (GB),streaming,use_fp16_torch_dtype,npu_group_size"
)
LEAST = "repo_id: [a/b]\nin_out_pairs: ['8-4']\n"


def test_a_config_runs_and_writes_the_original_columns(bench, tmp_path, monkeypatch):
    tiny_llama(tmp_path / "hub" / "tiny")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(
        "repo_id:\n  - 'someone/tiny'\nlocal_model_hub: hub\nnum_trials: 2\nbatch_size: [1, 2]\n"
        "in_out_pairs: ['8-4', '9-4']\nexclude: ['someone/tiny:9', 'someone/tiny:8:1']\n",
        encoding="utf-16",
        newline="\r\n",
    )
    (result,) = bench("--config", "config.yaml", "--json")["results"]
    (table,) = tmp_path.glob("transformer_int4-results-????-??-??.csv")
    lines = table.read_text().splitlines()
    assert lines[0] == COLUMNS
    (row,) = csv.DictReader(lines)
    assert result["quant"] == "int4"
    cells = [row[name] for name in ("", "model", "input/output tokens", "batch_size", "low_bit")]
    assert cells == ["0", "someone/tiny", "8-4", "2", "sym_int4"]
    first, second = result["decode"]["latency_seconds"]["rounds"]
    mean_ms = 1000 * (first + second) / 2
    assert float(row["2+ avg latency (ms/token)"]) == pytest.approx(mean_ms, abs=0.0051)


def test_the_shipped_config_needs_only_a_cpu_api_and_a_real_folder(tmp_path):
    text = outside.shared("data", "ipex-llm", "config.yaml").read_text(encoding="utf-8")
    text = text.replace("'path to your local model hub'", "")
    path = tmp_path / "config.yaml"
    path.write_text(text.replace("transformer_int4_fp16_gpu", "transformer_int4"), "utf-8")
    cases = read_config(path).cases
    lengths = [(case.workload.n_in, case.workload.n_out) for case in cases]
    assert lengths == [(32, 32), (960, 64), (1024, 128)]
    assert (cases[0].rounds, cases[0].warm_ups, cases[0].sampling) == (3, 1, {"temperature": 0})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expected keys"),
        ("repo_id: [a\n", "not valid YAML at line 2"),
        ("repo_id: [a/b]", "in_out_pairs is missing"),
        ("repo_id: [a/b]\nin_out_pairs: [32]", "must hold text"),
        (LEAST + "repo_id: c/d", "given twice"),
        (LEAST + "num_trial: 3", "Did you mean num_trials"),
        (LEAST + "num_trials: 0", "from 1 to"),
        (LEAST + "num_beams: 4", "no beam search"),
        (LEAST + "low_bit: fp8", "Use sym_int4"),
        (LEAST + "test_api: [transformer_int4_gpu]", "Use transformer_int4"),
        (LEAST + "local_model_hub: absent", "not a folder"),
        (LEAST + "exclude: ['a/b:8']", "nothing to run"),
    ],
)
def test_what_cannot_be_run_is_refused(tmp_path, text, message):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(NybbleError, match=rf"config\.yaml: .*{message}"):
        read_config(path)
