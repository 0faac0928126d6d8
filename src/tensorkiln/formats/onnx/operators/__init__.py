"""Importers of ONNX operators, a module for each family. `table.importers` finds every module here."""
