"""Device meshes, sharding, host collectives, preemption and XLA flags."""
