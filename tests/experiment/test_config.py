import pytest

from tensortree import TensortreeError
from tensortree.experiment.config.config import load_config

CONFIG_LINES = [
    "seed: 0",
    "data: {type: npz, path: absent.npz}",
    "model: {type: mlp}",
    "optimizer: {type: adam, learning_rate: 1e-3}",
    "train: {epochs: 1}",
]


def load_test_config(tmp_path, line=None, overrides=(), text=None):
    """Load `CONFIG_LINES` with one section replaced by `line`, which becomes line 1."""
    other_lines = [
        default for default in CONFIG_LINES if not line or not line.startswith(default.split(":")[0] + ":")
    ]
    (tmp_path / "c.yaml").write_bytes((text or "\n".join([line or "", *other_lines])).encode())
    return load_config(tmp_path / "c.yaml", overrides)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimiser: adam", "1: optimiser: unknown section 'optimiser'. Did you mean 'optimizer'"),
        ("model:\n  type: mlp\n  hiden: [3]", "3: model.hiden: unknown key 'hiden'. Did you mean 'hidden'"),
        ("model: {type: mpl}", "1: model.type: unknown model 'mpl'. Did you mean 'mlp'"),
        ("model: {hidden: [3]}", "1: model: the key 'type' is missing"),
        ("model: {type: mlp, hidden: 3}", "1: model.hidden: expected list, found 3"),
        (
            "model: {type: mlp, hidden: [3, 0]}",
            "1: model.hidden: expected .*1, found 0",
        ),
        ("model: {type: mlp, dropout: 1.5}", "1: model.dropout: .* below 1, found 1.5"),
        ("model: {type: mlp, activation: rleu}", "1: model.*Did you mean 'relu'"),
        ("model: {type: 'nowhere:net'}", "1: model.type: cannot import 'nowhere'"),
        ("data: {type: npz}", "1: data: the key 'path' is missing"),
        ("data: {type: digits, validation: 20}", "1: data.validation: .* found 20"),
        ("train:\n  epochs: 1\n  epochs: 2", "3: train.epochs: duplicate key, first given on line 2"),
        ("train:\n  <<: {batch_size: 2}\n  epochs: 1\n  epochs: 2", "4: train.epochs: duplicate key"),
        ("train: {epochs: 1, steps: 2}", "1: train: set either epochs or steps"),
        ("train: {epochs: true}", "1: train.epochs: expected integer, found True"),
        ("train: {epochs: 1.5}", "1: train.epochs: expected integer"),
        ("train: {epochs: 2024-13-45}", "1: train.epochs: expected integer, found '2024-13-45'"),
        ("train: {epochs: 1, loss: crossentropy}", "1: train.loss: .*Did you mean 'cross_entropy'"),
        ("train: {epochs: 1, metrics: [acuracy]}", "1: train.metrics: .*Did you mean 'accuracy'"),
        ("seed: -1", "1: seed: expected .* from 0"),
        ("seed: !!python/object/apply:os.getcwd []", "1: seed: the tag"),
        ("seed: [1", r"\d: the file is not valid YAML"),
        ("train:\n\tepochs: 1", r"2: .*The line is '\\tepochs: 1'"),
        ("checkpoint: {keep: 0}", "1: checkpoint.keep"),
        ("optimizer: {type: adam, learning_rate: .nan}", "1: optimizer.learning_rate"),
        ("optimizer: {type: adam, learning_rate: -1}", "1: optimizer.learning_rate"),
        ("optimizer:\n  type: adam\n  learning_rate: 0,001", "3: optimizer.learning_rate: expected number"),
        ("optimizer: {type: adam, learning_rate: {type: cosin}}", "1: .*Did you mean 'cosine'"),
        (
            "optimizer: {type: per_path, rules: {a: {type: adam, b3: 1}}}",
            "1: optimizer.rules.a.b3: unknown key",
        ),
        ("optimizer:\n  rules:\n    */bias: frozen", "3: .*Quote a pattern"),
        ("optimizer: optax:loin", "1: optimizer.type: optax has no attribute 'loin'. Did you mean 'lion'"),
        ("optimizer: optax:lion", "1: optimizer: the key 'learning_rate' is missing"),
        ("optimizer: {type: 'optax:lion', learning_rate: fast}", "1: optimizer.learning_rate: expected"),
        ("optimizer: optax:scale_by_adam", "1: optimizer: .* does not step against the gradient"),
    ],
)
def test_invalid_config_error_names_file_line_and_key(tmp_path, line, message):
    with pytest.raises(TensortreeError, match=f"c.yaml:{message}"):
        load_test_config(tmp_path, line)


@pytest.mark.parametrize(
    "name", ["lion", "adamw", "adafactor", "lamb", "sgd", "contrib.muon", "contrib.prodigy"]
)
def test_optax_optimizer_reference_round_trips(tmp_path, name):
    config = load_test_config(tmp_path, f"optimizer: {{type: 'optax:{name}', learning_rate: 1e-2}}")
    assert load_config(config.to_json()).to_json() == config.to_json()
    assert config.to_json()["optimizer"]["learning_rate"] == 0.01


def test_config_accepts_bom_crlf_and_document_markers(tmp_path):
    expected = load_test_config(tmp_path).to_json()
    for text in [
        "\ufeff" + "\r\n".join(CONFIG_LINES),
        "---\n# title\n\n" + "  \n\n".join(CONFIG_LINES) + "\n...\n",
    ]:
        assert load_test_config(tmp_path, text=text).to_json() == expected
    assert expected["optimizer"]["learning_rate"] == 0.001 and expected["model"]["hidden"] == [128]


def test_relative_paths_resolve_against_their_origin(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    assert load_test_config(tmp_path).data.arguments["path"] == tmp_path / "absent.npz"
    assert (
        load_test_config(tmp_path, overrides=["data.path=b.npz"]).data.arguments["path"]
        == tmp_path / "cwd/b.npz"
    )


def test_overrides_set_nested_keys_and_list_items(tmp_path):
    overrides = [
        "train.steps=1e3",
        "model.hidden=[4, 5]",
        "model.hidden.1=6",
        "checkpoint.keep=1",
        "optimizer.eps=1e-6",
    ]
    actual = load_test_config(tmp_path, "optimizer: adam", overrides).to_json()
    assert (actual["train"]["steps"], actual["train"]["epochs"], actual["model"]["hidden"]) == (
        1000,
        None,
        [4, 6],
    )
    assert (actual["checkpoint"]["keep"], actual["optimizer"]["eps"]) == (1, 1e-6)
    assert load_test_config(tmp_path, overrides={"model.hidden": (7,)}).model.arguments["hidden"] == [7]
    for text, message in [
        ("train.epoch=2", "override: train.epoch: .*Did you mean 'epochs'"),
        ("seed", "unexpected argument 'seed'"),
    ]:
        with pytest.raises(TensortreeError, match=message):
            load_test_config(tmp_path, overrides=[text])


@pytest.mark.parametrize(
    "text",
    [
        "a: " + "[" * 5000 + "]" * 5000,
        "a0: &a0 [1, 1]\n" + "\n".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(25)),
        "a: &a [*a]",
        "a: &a {<<: *a}",
        "#" * 2**20,
    ],
    ids=["nesting", "aliases", "cycle", "merge cycle", "size"],
)
def test_config_rejects_excessive_size_depth_and_cycles(tmp_path, text):
    with pytest.raises(TensortreeError, match=r"is limited to|depth|other mappings"):
        load_test_config(tmp_path, text=text)
