"""Starts a real model server on loopback, to try `--judge` against.

    python tools/judge_server.py FOLDER [PORT]

It needs llama.cpp's `llama-server` on PATH. The first time it also needs PyPI's `gguf` and
`huggingface_hub`, to fetch SmolLM2-135M-Instruct and convert it into FOLDER. Without PORT it only
does that. The model is far too small to judge well; it serves to check the protocol.
"""

import json
import os
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TENSORS = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
}


def fetch(name: str) -> bytes:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(MODEL, name)).read_bytes()
    except Exception as error:  # The client's own classes vary with its version.
        reason = str(error).strip().partition("\n")[0]
        sys.exit(f"cannot fetch {name} of {MODEL}: {reason}")


def add_vocabulary(writer, config: dict) -> None:
    import gguf

    tokenizer = json.loads(fetch("tokenizer.json"))
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {each["content"] for each in tokenizer["added_tokens"]}
    tokens, kinds = sorted(vocabulary, key=vocabulary.get), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads(fetch("tokenizer_config.json"))["chat_template"])


def add_weights(writer, config: dict) -> None:
    import numpy

    data = fetch("model.safetensors")
    start = 8 + int.from_bytes(data[:8], "little")
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    for name, facts in json.loads(data[8:start]).items():
        if name == "__metadata__":
            continue
        assert facts["dtype"] == "BF16", "the model's format has changed"
        first, last = facts["data_offsets"]
        halves = numpy.frombuffer(data, "<u2", (last - first) // 2, start + first)
        weights = (halves.astype("<u4") << 16).view("<f4").reshape(facts["shape"])
        part, block = name.removeprefix("model.").removesuffix(".weight"), ""
        if part.startswith("layers."):
            _, number, part = part.split(".", 2)
            block = f"blk.{number}."
        if count := heads.get(TENSORS[part]):  # llama.cpp rotates neighbours, not halves.
            pairs = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2)
            weights = pairs.reshape(weights.shape)
        kind = "<f2" if weights.ndim > 1 else "<f4"
        writer.add_tensor(f"{block}{TENSORS[part]}.weight", weights.astype(kind))


def convert(path: Path) -> None:
    import gguf

    config, draft = json.loads(fetch("config.json")), path.with_suffix(".part")
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_vocabulary(writer, config)
    add_weights(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.rename(path)


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    path = Path(sys.argv[1], "smollm2.gguf")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        convert(path)
    if len(sys.argv) == 3:
        where = ["--host", "127.0.0.1", "--port", sys.argv[2]]
        os.execvp("llama-server", ["llama-server", "-m", path, "-c", "4096", "-t", "1", *where])


if __name__ == "__main__":
    main()
