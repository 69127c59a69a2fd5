"""Large resident matrices, sharded by rows over Dask workers. The disk is the truth, and the workers a cache of it."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from shunter.serving import Runtime, ShunterError

if TYPE_CHECKING:
    from shunter_service.cluster.keeper import Cluster


def cluster_at(address: str, runtime: Runtime, data_dir: Path) -> "Cluster":
    """Dask is imported only here."""
    for package in ("distributed", "cryptography"):
        if not find_spec(package):
            raise ShunterError(
                f'--cluster needs {package}, which is not installed; run pip install "shunter[cluster]", '
                "or build the image with --build-arg EXTRAS=cluster"
            )
    from shunter_service.cluster.keeper import Cluster

    return Cluster(runtime, address, data_dir)
