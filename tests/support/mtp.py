"""Tiny models with an MTP layer, and that layer's arithmetic from transformers' own decoder layers.

transformers has no MTP layer, so the reference joins its parts as llama.cpp's `graph_mtp` does for
qwen35, qwen4exp and deepseek2, and as vLLM does for Nemotron. The files' names are those that
llama.cpp's converter reads and writes.
"""

import numpy as np
from safetensors.numpy import load_file, save_file

from support import qwen3_5, qwen4
from support.hybrids import hybrid_gguf_parts, save_hybrid
from support.qwen3_5 import FULL, LINEAR
from support.tiny import Draw, write_gguf

WIDTH = 64
_TYPES = {"layer_types": [LINEAR, LINEAR, FULL]}
_WRITERS = {
    "qwen3_5": (qwen3_5.tiny_qwen3_5, qwen3_5.tiny_qwen3_5_gguf, _TYPES),
    "qwen3_5_moe": (qwen3_5.tiny_qwen3_5, qwen3_5.tiny_qwen3_5_gguf, _TYPES | qwen3_5.MOE),
    "qwen4": (qwen4.tiny_qwen4, qwen4.tiny_qwen4_gguf, _TYPES),
}
FAMILIES = (*_WRITERS, "glm", "nemotron")
_LAST = "model.layers.2."


class MtpModel:
    """A folder and a GGUF file of one model.

    The MTP layer's block and last norm are those that end `donor`, another model of the family.
    """

    def __init__(self, family, root, **changes):
        self.family, self.folder, self.donor = family, root / "model", root / "donor"
        self.gguf = root / "model.gguf"
        draw, n_streams = Draw(5), 4 if family == "qwen4" else 1
        self.embedding_norm = draw.vector(WIDTH, mean=1)
        self.hidden_norm = draw.vector(n_streams * WIDTH, mean=1)
        self.projection = draw.matrix(WIDTH, 2 * WIDTH)
        if family == "glm":
            self._write_glm()
        elif family == "nemotron":
            self._write_nemotron()
        else:
            *writers, config = _WRITERS[family]
            self._write_qwen(*writers, config | changes)

    def _write_qwen(self, write_folder, write_file, config):
        stored, converted = {}, {}
        write_folder(self.donor, seed=7, edit=stored.update, **config)
        write_file(self.donor / "donor.file", seed=7, edit=converted.update, **config)
        mixer = "model.hyper_connection_mixer."
        added = _moved(stored, _LAST, "mtp.layers.0.") | _moved(stored, "model.norm.", "mtp.norm.")
        added |= _moved(stored, mixer, mixer.replace("model", "mtp"))
        added["mtp.pre_fc_norm_embedding.weight"] = self.embedding_norm - 1
        added["mtp.pre_fc_norm_hidden.weight"] = self.hidden_norm - 1
        names = ("fc_embedding", "fc_hidden") if self.family == "qwen4" else ("fc",)
        for name, part in zip(names, np.split(self.projection, len(names), axis=1), strict=True):
            added[f"mtp.{name}.weight"] = part.copy()
        write_folder(self.folder, edit=lambda tensors: tensors.update(added), **config)
        keys = {"block_count": 4, "nextn_predict_layers": 1}
        keys["attention.recurrent_layers"] = [True, True, False, False]
        if self.family == "qwen4":
            keys["attention.compress_ratios"] = [0, 0, 4, 4]
        added = self._gguf_tensors(converted, "blk.3.")
        write_file(self.gguf, metadata=keys, edit=lambda tensors: tensors.update(added), **config)

    def _write_glm(self):
        save_hybrid("glm", self.donor, num_hidden_layers=3)
        save_hybrid("glm", self.folder)
        keys = {"block_count": 3, "nextn_predict_layers": 1}
        entries, tensors = hybrid_gguf_parts("glm", self.folder, metadata=keys)
        tensors |= self._gguf_tensors(hybrid_gguf_parts("glm", self.donor)[1], "blk.2.")
        write_gguf(self.gguf, entries, tensors)
        stored, tensors = (load_file(at / "model.safetensors") for at in (self.donor, self.folder))
        tensors |= _moved(stored, _LAST, _LAST) | self._own_tensors(_LAST)
        tensors |= _moved(stored, "model.norm.", f"{_LAST}shared_head.norm.")
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})

    def _write_nemotron(self):
        name, first, second = "nemotron_h experts", "mtp.layers.0.", "mtp.layers.1."
        save_hybrid(name, self.donor, hybrid_override_pattern="*E", num_hidden_layers=2)
        save_hybrid(name, self.folder)
        keys = {"block_count": 5, "nextn_predict_layers": 1}
        keys["attention.head_count_kv"] = [0, 2, 0, 0, 2]
        keys["feed_forward_length"] = [0, 0, 0, 32, 32]
        entries, tensors = hybrid_gguf_parts(name, self.folder, metadata=keys)
        donor = hybrid_gguf_parts(name, self.donor)[1]
        donor["blk.1.post_attention_norm.weight"] = donor.pop("blk.1.attn_norm.weight")
        tensors |= _moved(donor, "blk.0.", "blk.4.") | _moved(donor, "blk.1.", "blk.4.")
        write_gguf(self.gguf, entries, tensors | self._gguf_tensors(donor, "blk.4."))
        stored, tensors = (load_file(at / "model.safetensors") for at in (self.donor, self.folder))
        tensors |= _moved(stored, "backbone.layers.", "mtp.layers.") | self._own_tensors(first)
        tensors |= _moved(stored, "backbone.norm_f.", f"{second}final_layernorm.")
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})

    def _gguf_tensors(self, donor, at):
        tensors = _moved(donor, "blk.2.", at) | self._own_tensors(f"{at}nextn.")
        tensors |= _moved(donor, "output_norm.", f"{at}nextn.shared_head_norm.")
        return tensors | _moved(donor, "output_hc_", f"{at}nextn.hc_head_")

    def _own_tensors(self, at):
        own = {"enorm": self.embedding_norm, "hnorm": self.hidden_norm, "eh_proj": self.projection}
        return {f"{at}{name}.weight": values for name, values in own.items()}

    def reference(self, prompt, reply, n_guesses):
        """The logits of each guess in a greedy draft that follows `reply`."""
        import torch
        from transformers import AutoModelForCausalLM

        model, donor = (
            AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
            for folder in (self.folder, self.donor)
        )

        def run(decoder, tokens):
            """The final norm's output, and what the next MTP step reads."""
            seen = []
            hook = decoder.layers[-1].register_forward_hook(lambda *call: seen.append(call[2]))
            normed = decoder(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
            hook.remove()
            return normed, seen[0][0] if self.family == "qwen4" else normed

        def norm(rows, weight):
            rows = rows.double().numpy().reshape(len(rows), -1, WIDTH)
            size = np.sqrt(np.mean(rows**2, axis=-1, keepdims=True) + model.config.rms_norm_eps)
            return rows / size * weight.reshape(-1, WIDTH)

        def replace_input(module, arguments):
            embedded = norm(model.get_input_embeddings()(torch.tensor(tokens)), self.embedding_norm)
            halves = np.broadcast_arrays(embedded, norm(hidden, self.hidden_norm))
            joined = np.concatenate(halves, axis=-1) @ self.projection.T
            return torch.tensor(joined).float().reshape(arguments[0].shape), *arguments[1:]

        first = donor.model.layers[0 if self.family == "nemotron" else -1]
        first.register_forward_pre_hook(replace_input)
        with torch.no_grad():
            tokens, logits = list(reply), []
            hidden = run(model.model, prompt + reply[:-1])[1][len(prompt) - 1 :]
            for _ in range(n_guesses):
                normed, own = run(donor.model, tokens)
                logits.append(model.lm_head(normed[-1]).numpy())
                tokens.append(int(logits[-1].argmax()))
                hidden = torch.cat([hidden, own[-1:]])
        return np.array(logits)


def _moved(tensors, old, new):
    return {new + name.removeprefix(old): tensors[name] for name in tensors if name.startswith(old)}
