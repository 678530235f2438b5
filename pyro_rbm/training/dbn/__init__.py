"""Training deep belief nets: layer by layer, by up-down, and as classifiers."""
