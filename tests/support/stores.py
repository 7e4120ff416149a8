"""The folders of Hugging Face and Ollama, laid out as those programs do it."""

import hashlib
import json
import shutil


def ollama_model(store, name="registry.ollama.ai/library/tiny/latest", **layers):
    """Each layer is a file, text, or an object to write as JSON. Returns the manifest's path."""
    entries = []
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, content in layers.items():
        if hasattr(content, "read_bytes"):
            data = content.read_bytes()
        else:
            data = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        entries.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    manifest = store / "manifests" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": entries}))
    return manifest


def hub_snapshot(cache, repository, files, commit="a" * 40):
    """Add the folder `files` as the newest revision. Returns the snapshot."""
    root = cache / f"models--{repository.replace('/', '--')}"
    snapshot = root / "snapshots" / commit
    for folder in (snapshot, root / "blobs", root / "refs"):
        folder.mkdir(parents=True, exist_ok=True)
    for file in files.iterdir():
        blob = root / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
        (snapshot / file.name).symlink_to(shutil.copy(file, blob))
    (root / "refs" / "main").write_text(commit)
    return snapshot
