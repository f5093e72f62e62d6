"""Show whether a faster arithmetic or calculator keeps the physics."""

from tripet.validate.candidates import Candidate
from tripet.validate.plan import Plan, make_plan
from tripet.validate.report import Report
from tripet.validate.runner import validate
from tripet.validate.thresholds import Thresholds

__all__ = ["Candidate", "Plan", "Report", "Thresholds", "make_plan", "validate"]
