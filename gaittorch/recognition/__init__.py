"""Enroll subjects in a model file, and identify or verify probes against it."""

from gaittorch.recognition.enrollment import EnrollmentResult, enroll
from gaittorch.recognition.identification import identify, verify
from gaittorch.recognition.model_info import ModelInfo, info
from gaittorch.recognition.results import Candidate, Identification, Verification

__all__ = [
    "Candidate",
    "EnrollmentResult",
    "Identification",
    "ModelInfo",
    "Verification",
    "enroll",
    "identify",
    "info",
    "verify",
]
