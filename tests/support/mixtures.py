"""A mixture whose experts outweigh the rest of it, for the tests of budgets."""

import numpy as np

from support.tiny import tiny_gguf

N_EXPERTS, N_CHOSEN = 48, 4


def write_gguf_mixture(path, **options):
    """26 MB of experts, in two sizes."""
    rng = np.random.default_rng(0)

    def stack(tensors):
        for name in [name for name in tensors if "ffn_" in name and "norm" not in name]:
            values = tensors.pop(name)
            experts = np.broadcast_to(values, (N_EXPERTS, *values.shape))
            tensors[name.replace(".weight", "_exps.weight")] = experts  # The blocks are random.
            if "gate" in name:
                router = rng.standard_normal((N_EXPERTS, 256), "float32")
                tensors[name.replace(".weight", "_inp.weight")] = router

    def kind(name):
        return "F32" if "_inp" in name else "Q6_K" if name.startswith("blk.0.") else "Q4_K"

    metadata = {"llama.expert_count": N_EXPERTS, "llama.expert_used_count": N_CHOSEN}
    return tiny_gguf(path, kind=kind, metadata=metadata, edit=stack, **options)
