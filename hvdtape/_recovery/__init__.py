"""Carries training on after a crash, a signal or a change of workers."""

from hvdtape._fit.call import supervisors
from hvdtape._recovery.supervisor import supervise

supervisors.append(supervise)
