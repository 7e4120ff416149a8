"""Torch archives, written by torch itself."""


def save(saved, path, *, legacy=False, protocol=2):
    import torch

    torch.save(saved, path, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    return path


def to_archives(folder, *, legacy=False):
    """Replace a folder's safetensors files and their index."""
    from safetensors.torch import load

    def renamed(text):
        return text.replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")

    for path in list(folder.glob("model*")):
        target = path.with_name(f"pytorch_{renamed(path.name)}")
        if path.suffix == ".json":
            target.write_text(renamed(path.read_text()))
        else:
            save(load(path.read_bytes()), target, legacy=legacy)
        path.unlink()
    return folder
