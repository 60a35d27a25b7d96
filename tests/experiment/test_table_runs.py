"""`init` and `predict` on tables."""

import csv

import duckdb
import numpy as np
import pandas as pd
import pytest

import tensortree as tt
from tensortree import TensortreeError, experiment
from tensortree.experiment.config.config import load_config

FRAME = pd.DataFrame({"size": np.arange(40) % 7 + 0.5, "alive": ["no", "yes"] * 20, "survived": [0, 1] * 20})


@pytest.mark.parametrize("name", ["table.csv.gz", "table.jsonl", "table.xlsx", "parts/0.parquet"])
def test_init_recognizes_format_and_drops_target_copy(tmp_path, name):
    file = tmp_path / name
    file.parent.mkdir(exist_ok=True)
    {
        ".gz": lambda: FRAME.to_csv(file, index=False),
        ".jsonl": lambda: FRAME.to_json(file, orient="records", lines=True),
        ".xlsx": lambda: FRAME.to_excel(file, index=False),
        ".parquet": lambda: duckdb.from_df(FRAME.astype({"alive": object})).write_parquet(str(file)),
    }[file.suffix]()
    config_file = experiment.init(tmp_path / name.split("/")[0], tmp_path / "config.yaml")
    arguments = load_config(config_file).data.arguments
    assert (arguments["target"], list(arguments["drop"])) == ("survived", ["alive"])
    assert "'alive' is under drop because it repeats the target" in config_file.read_text()


def test_predict_preserves_cells_and_accepts_previous_output(tmp_path):
    header = ["change", "balance", "ratio", "=note", "prediction", "y"]
    rows = [
        [f"{n - 20}%", f"-${n}", f"{n % 9 + 1},125", ["=1+1", "Zürich", "-"][n % 3], str(n % 5), str(n * n)]
        for n in range(40)
    ]
    rows[0][2] = "1,5"

    def write_rows(name, rows):
        (tmp_path / name).write_text("".join(";".join(row) + "\n" for row in [header, *rows]), "cp1252")
        return tmp_path / name

    source = {"type": "table", "path": write_rows("train.csv", rows), "target": "y"}
    config = {
        "data": source | {"separator": ";", "encoding": "cp1252"},
        "model": "mlp",
        "train": {"steps": 1},
    }
    tt.run(config, tmp_path / "run", quiet=True)
    new_rows = [*rows[1:3], [""] * 6, rows[3]]
    file = write_rows("new.csv", new_rows)
    expected = experiment.predict(tmp_path / "run", file, out=tmp_path / "out.csv")["prediction"]
    _, *output_rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    new_rows[3][3] = "'=1+1"
    assert [row[:6] for row in output_rows] == new_rows
    actual = experiment.predict(tmp_path / "run", tmp_path / "out.csv")["prediction"]
    np.testing.assert_array_equal(actual, expected)


def test_predict_rejects_utf8_file_under_inherited_encoding(tmp_path):
    text = "city,y\n" + "Köln,1.5\nZürich,2.5\n" * 10
    (tmp_path / "legacy.csv").write_text(text, "cp1252")
    (tmp_path / "new.csv").write_text(text, "utf-8")
    (tmp_path / "new.jsonl").write_text('{"city": "Köln"}\n{"city": "Zürich"}\n' * 10, "utf-8")
    source = {"type": "table", "path": tmp_path / "legacy.csv", "target": "y", "encoding": "cp1252"}
    tt.run({"data": source, "model": "mlp", "train": {"steps": 1}}, run := tmp_path / "run", quiet=True)
    with pytest.raises(TensortreeError, match=r"data\.encoding=utf-8"):
        experiment.predict(run, tmp_path / "new.csv")
    expected = experiment.predict(run, tmp_path / "legacy.csv")["prediction"]
    for name, overrides in [("new.csv", ["data.encoding=utf-8"]), ("new.jsonl", [])]:
        actual = experiment.predict(run, tmp_path / name, overrides)["prediction"]
        np.testing.assert_array_equal(actual, expected)
