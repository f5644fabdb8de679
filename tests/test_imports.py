"""import-linter holds the order of the packages. It cannot see a cycle through an `__init__.py`."""

from graphlib import TopologicalSorter

import grimp


def test_no_files_import_each_other():
    graph = grimp.build_graph("foveal", cache_dir=None)

    def imports(module):
        for other in graph.find_modules_directly_imported_by(module):
            # grimp does not know the compiled module, and takes its package for it.
            details = graph.get_import_details(importer=module, imported=other)
            if not all(each["line_contents"].endswith("import _kernels") for each in details):
                yield other

    edges = {module: set(imports(module)) for module in graph.modules}
    assert "foveal.serving.client" in edges["foveal.llm"]
    TopologicalSorter(edges).prepare()  # Its error names the files of a cycle.
