"""The path by which pickles of release 0.1.0 name ``DistanceScaling``."""

from gpu_pe.backends.scaling import DistanceScaling

Form = DistanceScaling
