"""Plugging Cascade into Vidur, and letting Vidur's simulator run."""

import time

from vidur.scheduler.global_scheduler import GlobalSchedulerRegistry
from vidur.scheduler.replica_scheduler.replica_scheduler_registry import ReplicaSchedulerRegistry
from vidur.simulator import Simulator

from cascade.backends.experiment import Experiment
from cascade.backends.metrics import Outcomes
from cascade.backends.native.driver import outcomes_of
from cascade.backends.vidur.cluster import Cluster
from cascade.backends.vidur.plugins import KEY, Plugin, configure
from cascade.backends.vidur.replica import PolicyScheduler
from cascade.backends.vidur.routing import Router
from cascade.progress import Progress
from cascade.scheduler.hooks import blamed

GlobalSchedulerRegistry.register(KEY, Router)
ReplicaSchedulerRegistry.register(KEY, PolicyScheduler)


def run(experiment: Experiment, report: Progress) -> Outcomes:
    cluster = Cluster(experiment, report)
    began_cpu_s = time.thread_time()
    simulator = Simulator(
        configure(experiment, cluster.first_jobs(), router=Plugin(cluster), scheduler=Plugin(cluster))
    )
    cluster.post = simulator._add_event
    report(0)
    with blamed(cluster.hooks, cluster.state):
        simulator.run()
    return outcomes_of(cluster.tables, time.thread_time() - began_cpu_s)
