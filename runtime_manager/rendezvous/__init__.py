"""Forming the job: the ranks find each other, and check that they belong together."""

from runtime_manager.rendezvous.client import rendezvous
from runtime_manager.rendezvous.membership import Membership
from runtime_manager.rendezvous.messages import RankInfo

__all__ = ["Membership", "RankInfo", "rendezvous"]
