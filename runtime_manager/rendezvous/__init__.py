"""Forming the job: the ranks find each other, and check that they belong together."""

from runtime_manager.rendezvous.client import Membership, rendezvous
from runtime_manager.rendezvous.membership import RankInfo

__all__ = ["Membership", "RankInfo", "rendezvous"]
