"""The vector instructions, and each library's version with the BLAS kernel that it runs."""

from importlib.metadata import version

import llvmlite.binding
from threadpoolctl import threadpool_info

from fastem._kernels.runtime.processor import BYTE_PRODUCTS, REGISTER_BYTES
from peer_benchmarks import alone, import_peer, print_head, print_row

MODULES = {
    "numba": "numba",
    "scikit-learn": "sklearn.mixture",
    "scikit-learn-intelex": "daal4py",
    "faiss-cpu": "faiss",
    "superkmeans": "superkmeans",
    "stepmix": "stepmix",
    "studenttmixture": "studenttmixture",
}


def describe(package):
    import_peer(MODULES[package])
    pools = [each for each in threadpool_info() if each["user_api"] == "blas"]
    kernels = (f"{each['prefix']} {each['version']}: {each.get('architecture')}" for each in pools)
    return version(package), "; ".join(kernels)


def main():
    processor = llvmlite.binding.get_host_cpu_name()
    print(f"{processor}: vectors of {8 * REGISTER_BYTES} bits, byte products by {BYTE_PRODUCTS}\n")
    print_head("Library", "Version", "BLAS libraries and their kernels")
    for package in MODULES:
        if isinstance(found := alone(describe, package), tuple):
            print_row(package, *found)


if __name__ == "__main__":
    main()
