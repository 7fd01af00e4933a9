"""A sentence model that is small enough to make on the spot, and simple enough to work out by hand."""

import json
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

WORDS = {"[UNK]": [1, 1, 1], "red": [3, 0, 0], "green": [0, 4, 0], "Rome": [0, 0, 2], "Oslo": [1, -2, 0]}


def write_model(folder, scale=1):
    """Each word's vector is its entry in `WORDS`."""
    (Path(folder) / "onnx").mkdir(parents=True, exist_ok=True)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["vectors", "input_ids"], ["tokens"])],
        "tiny",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "length"])],
        [helper.make_tensor_value_info("tokens", TensorProto.FLOAT, ["texts", "length", 3])],
        [numpy_helper.from_array(np.array([*WORDS.values()], np.float32) * scale, "vectors")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    Path(folder, "onnx", "model.onnx").write_bytes(model.SerializeToString())
    vocabulary = {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": vocabulary}
    Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)
