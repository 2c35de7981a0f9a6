"""Checking every byte of a store, and repairing what can be restored or made again."""

from stepstore.store.verify.api import Verification, verify
from stepstore.store.verify.damage import Damage

__all__ = ["Damage", "Verification", "verify"]
