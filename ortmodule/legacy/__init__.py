"""Importing this makes `onnxruntime.training` and `torch_ort` resolve to ortmodule. See docs/guides/migration.md."""

from ortmodule.legacy import importer, names

__all__: list[str] = []

importer.install(names.MODULES)
