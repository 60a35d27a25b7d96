"""Existing checkpoints depend on these literal file names and manifest keys."""

import json
import struct
import zlib

import jax
import numpy as np

import tensortree as tt


def test_manifest_keys_and_values_are_stable(tmp_path):
    tree = {"key": jax.random.key(7), "layers": [np.float32([[1, 2]]), (3, None)]}
    tt.save(tmp_path, tree, metadata={"note": "text"})
    assert sorted(file.name for file in tmp_path.iterdir()) == ["manifest.json", "tensors-0.safetensors"]

    tensor_bytes = (tmp_path / "tensors-0.safetensors").read_bytes()
    header = tensor_bytes[: 8 + int.from_bytes(tensor_bytes[:8], "little")]
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert list(manifest) == ["format", "version", "metadata", "tree", "files", "crc32"]
    checksum = manifest.pop("crc32")
    assert checksum == zlib.crc32(json.dumps(manifest).encode())
    assert manifest == {
        "format": "tensortree checkpoint",
        "version": 1,
        "metadata": {"note": "text"},
        "tree": {
            "dict": [
                ["key", {"array": "key"}],
                ["layers", {"list": [{"array": "layers/0"}, {"tuple": [{"value": 3}, {"value": None}]}]}],
            ]
        },
        "files": {
            "tensors-0.safetensors": {
                "header_crc32": zlib.crc32(header),
                "arrays": {
                    "key": {
                        "prng": "threefry2x32",
                        "dtype": "uint32",
                        "shape": [2],
                        "name": "key",
                        "crc32": zlib.crc32(struct.pack("<2I", 0, 7)),
                    },
                    "layers/0": {
                        "dtype": "float32",
                        "shape": [1, 2],
                        "name": "layers/0",
                        "crc32": zlib.crc32(struct.pack("<2f", 1, 2)),
                    },
                },
            }
        },
    }
