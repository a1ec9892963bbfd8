"""Forming the job: the ranks find each other, and check that they belong together."""

from runtime_manager.cluster import RankInfo
from runtime_manager.rendezvous.client import rendezvous
from runtime_manager.rendezvous.membership import Membership

__all__ = ["Membership", "RankInfo", "rendezvous"]
