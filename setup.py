from pathlib import Path

from Cython.Build import cythonize
from setuptools import find_packages, setup

# A module is compiled when a .pxd file beside it gives its C types.
HOT_MODULES = [str(path.with_suffix(".py")) for path in sorted(Path("walbeam").rglob("*.pxd"))]

setup(
    name="walbeam",
    version="0.1.0",
    description="A fast PostgreSQL logical-replication subscriber on Apache Beam and Spark",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["walbeam*"]),
    package_data={"": ["py.typed", "*.pxd", "*.sql"]},
    ext_modules=cythonize(HOT_MODULES, build_dir="build", compiler_directives={"annotation_typing": False}),
    install_requires=[
        "apache-beam~=2.79.0",  # the runners use private interfaces of this minor version
        "click>=8.2",
        "numpy>=1.26",
        "prometheus-client>=0.20",
        "psycopg[binary]>=3.2",
        "pyarrow>=18",
        "pyspark~=4.3.0",
        "python-json-logger>=3.1",
        "rich>=13",
        "tenacity>=9",
    ],
    extras_require={
        "test": [
            "Cython>=3.1",
            "hypothesis>=6.100",
            "import-linter~=2.18",
            "matplotlib>=3.8",
            "mypy~=2.5.0",  # a new minor version of a checker finds new faults in unchanged code
            "psutil>=6",
            "pyhamcrest>=2",  # for Beam's own runner tests
            "pytest>=8",
            "pytest-timeout>=2.3",
            "pytest-xdist>=3.6",
            "ruff~=0.17.8",
            "setuptools>=77",
        ],
    },
    entry_points={"console_scripts": ["walbeam = walbeam.cli:main"]},
)
