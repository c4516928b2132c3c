"""`lint-imports` holds the order of the packages, and this holds that of the files within them."""

from graphlib import TopologicalSorter


def test_no_files_import_each_other_in_a_circle():
    import grimp  # here, so that `pytest -m gpu` collects on a machine that has only pytest

    graph = grimp.build_graph("warploom", cache_dir=None)  # with imports in functions and under TYPE_CHECKING
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "warploom.sim.order" in imports["warploom.sim.warp"]
    TopologicalSorter(imports).prepare()  # its error lists the circle
