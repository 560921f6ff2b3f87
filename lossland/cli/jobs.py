"""Joining the other processes of a cluster's job."""

import os

from ..errors import LosslandError

_OPEN_MPI = {"num_processes": "OMPI_COMM_WORLD_SIZE", "process_id": "OMPI_COMM_WORLD_RANK"}


def join_job(coordinator: str | None) -> None:
    """The launcher is named, since JAX would otherwise go on to ask a cloud's metadata server."""
    import jax

    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if "OMPI_MCA_orte_hnp_uri" in os.environ:
        jax.distributed.initialize(coordinator, cluster_detection_method="ompi")
    elif all(variable in os.environ for variable in _OPEN_MPI.values()):
        # JAX knows Open MPI by the variable above, which version 5 does not set. It may also run inside a SLURM job.
        if coordinator is None:
            raise LosslandError(
                "Open MPI 5 does not say where its first process is; add --coordinator HOST:PORT, with the first "
                "host's name and any free port"
            )
        processes, rank = (int(os.environ[variable]) for variable in _OPEN_MPI.values())
        devices = [int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))]
        jax.distributed.initialize(coordinator, processes, rank, devices, cluster_detection_method="deactivate")
    elif "SLURM_STEP_NODELIST" in os.environ:
        jax.distributed.initialize(coordinator, cluster_detection_method="slurm")
    else:
        raise LosslandError("--distributed found no job to join; start the command with srun or Open MPI's mpirun")
