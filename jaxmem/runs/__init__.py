"""The run directory, its manifest and the stage runner. Independent of the recipe kind."""
