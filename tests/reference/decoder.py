"""Speculative decoding one token at a time, with a KV cache, from a head's exported files alone.

It shares no code with draftsmith. tests/engine pins it to vLLM.
"""

import json
import math
from collections import Counter

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file


def rope_table(parameters, size):
    """Each pair's angle per position, and the factor on the rotation."""
    theta, kind = parameters["rope_theta"], parameters["rope_type"]
    plain = theta ** (-2 * np.arange(size // 2) / size)
    if kind == "default":
        return plain, 1.0
    factor = parameters["factor"]
    if kind == "linear":
        return plain / factor, 1.0
    trained = parameters["original_max_position_embeddings"]
    if kind == "llama3":
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        kept = np.clip((trained * plain / (2 * math.pi) - low) / (high - low), 0, 1)
        return plain * (kept + (1 - kept) / factor), 1.0
    assert kind == "yarn"
    fast, slow = (size / 2 * math.log(trained / (turns * 2 * math.pi), theta) for turns in (32, 1))
    if parameters.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    first, last = max(fast, 0), min(slow, size - 1)
    kept = 1 - np.clip((np.arange(size // 2) - first) / (last - first), 0, 1)
    return plain * (kept + (1 - kept) / factor), 1 + 0.1 * math.log(factor)


class Drafter:
    def __init__(self, folder, embedding_table):
        self.config = json.loads((folder / "config.json").read_text())
        self.layer = self.config["transformer_layer_config"]
        self.w = {name: value.double().numpy() for name, value in load_file(folder / "model.safetensors").items()}
        self.table = self.w.get("embed_tokens.weight", embedding_table.detach().double().numpy())
        self.cache = []

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.layer["rms_norm_eps"]) * self.w[f"{name}.weight"]

    def linear(self, x, name):
        return self.w[f"{name}.weight"] @ x

    def combine(self, aux):
        aux = np.asarray(aux, dtype=np.float64)
        if self.config["norm_before_fc"]:
            aux = self.norm(aux, "input_norm")
        if self.config["fc_norm"]:
            states = np.split(aux, len(self.config["eagle_aux_hidden_state_layer_ids"]))
            aux = np.concatenate([self.norm(state, f"fc_norm.{slot}") for slot, state in enumerate(states)])
        return self.linear(aux, "fc")

    def step(self, token, hidden, position):
        """Forget the cache from `position` on, add this row, and return the logits and the next state."""
        size = self.layer["head_dim"]
        normed = self.norm(hidden, "layers.0.hidden_norm")
        x = np.concatenate([self.norm(self.table[token], "layers.0.input_layernorm"), normed])
        q, k, v = (self.linear(x, f"layers.0.self_attn.{name}_proj").reshape(-1, size) for name in "qkv")
        if self.layer["model_type"] == "qwen3":
            q, k = self.norm(q, "layers.0.self_attn.q_norm"), self.norm(k, "layers.0.self_attn.k_norm")
        angles, factor = rope_table(self.layer["rope_parameters"], size)
        q, k = ((x[:, : size // 2] + 1j * x[:, size // 2 :]) * factor * np.exp(1j * position * angles) for x in (q, k))

        assert len(self.cache) >= position
        self.cache[position:] = [(k, v)]
        keys, values = (
            np.stack(column) for column in zip(*self.cache[-self.layer.get("sliding_window", 0) :], strict=True)
        )
        attended = []
        for index, query in enumerate(q):
            shared = index * len(k) // len(q)
            scores = (keys[:, shared] @ query.conj()).real / math.sqrt(size)
            weights = np.exp(scores - scores.max())
            attended.append(weights @ values[:, shared] / weights.sum())

        out = normed if self.config["norm_before_residual"] else hidden
        out = out + self.linear(np.concatenate(attended), "layers.0.self_attn.o_proj")
        x = self.norm(out, "layers.0.post_attention_layernorm")
        gate, up = self.linear(x, "layers.0.mlp.gate_proj"), self.linear(x, "layers.0.mlp.up_proj")
        out = out + self.linear(gate / (1 + np.exp(-gate)) * up, "layers.0.mlp.down_proj")
        final = self.norm(out, "norm")
        return self.linear(final, "lm_head"), final if self.config["norm_output"] else out

    def catch_up(self, tokens, aux, first, last):
        """Feed the verifier's rows `first` to `last`, and return the last one's logits and state."""
        for row in range(first, last + 1):
            result = self.step(tokens[row + 1], self.combine(aux[row]), row)
        return result

    def best(self, logits):
        index = int(logits.argmax())
        return index + int(self.w["d2t"][index]) if "d2t" in self.w else index


class PlainVerifier:
    """A transformers model that sees one conversation at a time, exactly as its own processor prepares it."""

    def __init__(self, folder):
        self.sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        auto = transformers.AutoModelForImageTextToText if self.sees else transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(folder, dtype=torch.float32)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.stop = self.model.generation_config.eos_token_id

    def prompt(self, row):
        """The inputs for a row's first turn, whose images stand where it says <image>."""
        text = row["messages"][0]["content"]
        images = [Image.open(path) for path in row.get("images", [])]
        if images and self.model.config.model_type == "llava":
            text = "\n".join(["<image>"] * len(images) + text.split("<image>"))
        elif images and self.model.config.model_type in ("gemma4", "llama4", "mistral3"):
            text = text.replace("<image>", self.processor.image_token)
        else:
            text = text.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
        turn = [{"role": "user", "content": text}]
        text = self.processor.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        pictures = {"images": images} if images else {}
        inputs = self.processor(text=[text], **pictures, add_special_tokens=False, return_tensors="pt")
        pixels = {name: inputs[name] for name in inputs if name.startswith(("pixel", "image"))}
        pixels = {name: value.float() if value.is_floating_point() else value for name, value in pixels.items()}
        return inputs["input_ids"][0].tolist(), pixels

    def inputs(self, tokens, pixels):
        inputs = {"input_ids": torch.tensor([tokens]), **pixels}
        if "image_grid_thw" in pixels or "image_position_ids" in pixels:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == self.model.config.image_token_id).int()
        return inputs

    def answer(self, row, max_tokens):
        tokens, pixels = self.prompt(row)
        whole = self.model.generate(**self.inputs(tokens, pixels), do_sample=False, max_new_tokens=max_tokens)
        return self.processor.decode(whole[0, len(tokens) :], skip_special_tokens=True)

    @torch.no_grad()
    def run(self, tokens, pixels, layer_ids=(), answer_start=None):
        """The logits [T, V], and what enters each of the layers, side by side [T, n H]."""
        inner = getattr(self.model, "language_model", self.model).model
        decoder = getattr(inner, "language_model", inner)
        stages = [*decoder.layers, getattr(decoder, "norm", None) or decoder.embedding_norm]
        seen = []
        hooks = [
            stages[k].register_forward_pre_hook(lambda _, args: seen.append(args[0][0].clone())) for k in layer_ids
        ]
        logits = self.model(**self.inputs(tokens, pixels), use_cache=False).logits[0]
        if penalty := self.model.generation_config.repetition_penalty:
            used = torch.nn.functional.one_hot(torch.tensor(tokens), logits.shape[1]).cumsum(0) > 0
            logits = torch.where(used, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        published = self.model.generation_config.to_dict()
        for row in range(answer_start or len(tokens), len(tokens)):
            for token, count in Counter(tokens[answer_start : row + 1]).items():
                logits[row, token] -= published.get("presence_penalty", 0) + count * published.get(
                    "frequency_penalty", 0
                )
        for hook in hooks:
            hook.remove()
        return logits, torch.cat(seen, dim=-1).numpy() if seen else None


def speculate(verifier, head_folder, rows, max_tokens, draft_tokens):
    """Serve the rows' first turns greedily, and count as vLLM does."""
    drafter = Drafter(head_folder, verifier.model.get_input_embeddings().weight)
    layer_ids = drafter.config["eagle_aux_hidden_state_layer_ids"]
    rounds, accepted = 0, [0] * draft_tokens
    for row in rows:
        tokens, pixels = verifier.prompt(row)
        start, fed = len(tokens), 0
        logits, aux = verifier.run(tokens, pixels, layer_ids)
        tokens.append(int(logits[-1].argmax()))
        while len(tokens) - start < max_tokens and verifier.stop not in tokens[start:]:
            last = len(tokens) - 2
            scores, state = drafter.catch_up(tokens, aux, fed, last)
            fed, drafts = last + 1, [drafter.best(scores)]
            while len(drafts) < draft_tokens:
                scores, state = drafter.step(drafts[-1], state, last + len(drafts))
                drafts.append(drafter.best(scores))

            # A drafted image placeholder is never right, and transformers would look for its image.
            placeholder = getattr(verifier.model.config, "image_token_id", None)
            checked = [0 if token == placeholder else token for token in drafts]
            logits, aux = verifier.run(tokens + checked, pixels, layer_ids, start)
            wanted = logits[last + 1 :].argmax(-1).tolist()
            right = next((i for i, token in enumerate(drafts) if token != wanted[i]), draft_tokens)
            tokens += wanted[: right + 1]
            rounds += 1
            accepted = [count + (position < right) for position, count in enumerate(accepted)]
    return {"drafts": rounds, "accepted_per_position": accepted}
