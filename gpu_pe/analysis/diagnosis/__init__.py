"""Whether a distance matrix is a metric and Euclidean, and how many axes it needs."""

from gpu_pe.analysis.diagnosis.compute import build_diagnosis_job, diagnose
from gpu_pe.analysis.diagnosis.result import Diagnosis

__all__ = ["Diagnosis", "build_diagnosis_job", "diagnose"]
