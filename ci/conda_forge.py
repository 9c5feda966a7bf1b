"""Installs packages that PyPI does not have: python ci/conda_forge.py DIRECTORY PACKAGE..."""

import asyncio
import sys

import rattler


def install_packages(prefix, package_specs):
    async def solve_and_install():
        virtual_packages = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], package_specs, virtual_packages=virtual_packages)
        await rattler.install(packages, prefix, show_progress=False)

    print("Fetching from conda-forge:", *package_specs, flush=True)
    asyncio.run(solve_and_install())


if __name__ == "__main__":
    install_packages(sys.argv[1], sys.argv[2:])
