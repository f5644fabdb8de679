"""import-linter holds the order of the packages. It cannot see a cycle through an `__init__.py`."""

from graphlib import TopologicalSorter

import grimp


def test_no_files_import_each_other():
    graph = grimp.build_graph("foveal", cache_dir=None)

    def is_real(module, other):
        """grimp does not know the compiled `_kernels`, and takes its package for it."""
        details = graph.get_import_details(importer=module, imported=other)
        lines = (each["line_contents"].rpartition("import ")[2] for each in details)
        names = {name for line in lines for name in line.split(", ")} - {"_kernels"}
        return any(f"{other}.{name}" not in graph.modules for name in names)

    edges = {
        module: {
            other
            for other in graph.find_modules_directly_imported_by(module)
            if is_real(module, other)
        }
        for module in graph.modules
    }
    assert "foveal.serving.client" in edges["foveal.llm"]
    TopologicalSorter(edges).prepare()  # Its error names the files of a cycle.
