"""What befalls the soak's cluster: lost processes and nodes, drains, rolls and idle spells."""

import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from ..contenders.processes import signal_all
from ..kuberay.cluster import wait_for
from ..kuberay.pod import Pod
from .subject import NUM_REPLICAS, Subject

STORAGE_OUTAGE_SECONDS = 20


class Fault(NamedTuple):
    """One kind of fault."""

    inflict: Callable[[], None]
    may_fail_streams: bool = False
    """Whether a tenant's request may fail meanwhile. An admin call may under any fault."""

    @property
    def name(self) -> str:
        return self.inflict.__name__.replace("_", " ")


class Faults:
    """Each fault is a method that blocks until Serve has taken it in.

    `without_traffic` holds all requests back within its block.
    """

    def __init__(
        self, subject: Subject, without_traffic: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._subject = subject
        self._service = subject.service
        self._without_traffic = without_traffic
        self.sparing = [
            Fault(self.delete_a_pod),
            Fault(self.freeze_a_worker),
            Fault(self.kill_a_replica),
            Fault(self.kill_a_worker),
            Fault(self.lose_a_node),
            Fault(self.freeze_a_replica),
            Fault(self.lose_the_storage, may_fail_streams=True),
        ]
        """These leave the head's processes and the oldest worker pod alone."""
        self.restarting = [
            Fault(self.kill_the_controller),
            Fault(self.kill_an_ingress, may_fail_streams=True),
            Fault(self.kill_the_validator),
            Fault(self.change_the_weights),
            Fault(self.change_a_setting),
            Fault(self.scale_to_zero),
        ]

    @property
    def _youngest(self) -> Pod:
        return self._service.workers[-1]

    def kill_a_worker(self) -> None:
        self._strike(self._youngest, "WorkerActor", signal.SIGKILL, "Replica")

    def freeze_a_worker(self) -> None:
        self._strike(self._youngest, "WorkerActor", signal.SIGSTOP, "Replica")

    def kill_a_replica(self) -> None:
        self._strike(self._youngest, "Replica", signal.SIGKILL, "Replica")

    def freeze_a_replica(self) -> None:
        self._strike(self._youngest, "Replica", signal.SIGSTOP, "Replica")

    def kill_the_controller(self) -> None:
        self._strike(self._service.head, "Controller", signal.SIGKILL, "Controller")

    def kill_an_ingress(self) -> None:
        self._strike(self._service.head, "Ingress", signal.SIGKILL, "Ingress")

    def kill_the_validator(self) -> None:
        validators = wait_for(lambda: self._service.head.actors("ValidatorActor"))
        signal_all(validators, signal.SIGKILL)

    def lose_a_node(self) -> None:
        lost = self._youngest
        lost.power_off()
        self._service.add_worker_when_needed()
        self._subject.wait_for_replicas()
        lost.kill()

    def delete_a_pod(self) -> None:
        deleted = self._youngest
        deleted.terminate()
        self._service.add_worker_when_needed()
        deleted.wait_for_end()

    def lose_the_storage(self) -> None:
        """Put a file in the volume's place, so that nothing below it can be read or written."""
        volume = self._subject.state_dir.parent
        away = volume.rename(volume.with_name("away"))
        volume.touch()
        time.sleep(STORAGE_OUTAGE_SECONDS)
        volume.unlink()
        away.rename(volume)

    def change_the_weights(self) -> None:
        """Submit a config that must be refused, and put the old one back."""
        self._service.submit(quantization="int8")
        reason = self._service.wait_for_failure()
        if "cannot roll" not in reason:
            raise RuntimeError(f"the config failed for another reason: {reason}")
        self._service.submit()

    def change_a_setting(self) -> None:
        service = self._service
        service.args["max_num_seqs"] = 48 if service.args.get("max_num_seqs") == 64 else 64
        service.submit()
        service.add_worker_when_needed()
        self._subject.wait_for_replicas()
        (idle,) = (pod for pod in service.workers if not pod.actors("Replica"))
        service.release_when_idle(idle)

    def scale_to_zero(self) -> None:
        service = self._service
        with self._without_traffic():
            service.autoscaling["min_replicas"] = 0
            service.submit()
            for pod in service.workers:
                service.release_when_idle(pod)
            self._subject.http.get("/health").raise_for_status()
        service.add_worker_when_needed()
        service.autoscaling["min_replicas"] = NUM_REPLICAS
        service.submit()
        while len(service.workers) < NUM_REPLICAS:
            service.add_worker_when_needed()

    def _strike(self, pod: Pod, actor: str, number: signal.Signals, deployment: str) -> None:
        """Signal one actor, and wait until Serve has given up a replica of `deployment`."""
        before = self._service.replica_ids(deployment, "RUNNING")
        signal_all([pod.actors(actor)[0]], number)
        wait_for(lambda: before - self._service.replica_ids(deployment))
