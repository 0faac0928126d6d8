"""Importers of TFLite and Circle operators, a module for each family. `table.importers` finds every module here."""
