"""The estimators: EWC, MAS, SCP and Kronecker factors. docs/importance.md defines them."""

from .ewc_mas import ewc, mas
from .kronecker import kronecker
from .likelihoods import declared_likelihood, resolve_likelihood
from .scp import scp
