import subprocess
import sys

import pytest

from cloudml.registry import Registry


@pytest.mark.slurm
def test_an_editable_install_that_a_setup_line_activates_leads_to_the_snapshot(project, tmp_path):
    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    # This file is what an editable install of a src layout leaves.
    (next(environment.glob("lib/*/site-packages")) / "model.pth").write_text(f"{project.path}/src\n")
    live = project.write("src/model.py", "VALUE = 'frozen'\n")
    project.write("show.py", "import model, sys\nprint(model.VALUE, sys.prefix)\n")
    project.pool(setup=[f"source {environment}/bin/activate", "export PYTHONPATH=/nowhere"])
    project.manifest(
        project.traced("first", "go"), {"id": "show", "command": "python show.py", "depends_on": ["first"]}
    )
    project.commit()
    driver = project.start()
    project.await_starts(first=1)
    live.write_text("VALUE = 'edited'\n")
    project.open_gate()
    assert driver.wait() == 0, driver.log.read_text()
    assert project.stdout("show") == f"frozen {environment}\n"
    assert project.collection()["complete_baseline"]


@pytest.mark.slurm
def test_a_row_is_bound_to_the_image_file_that_it_ran_in(project):
    image = project.write("../eval.sif", "first").resolve()
    # A shell that drops the image's name stands in for the container.
    project.pool(container=f"""sh -c 'exec "$@"' {image}""")
    project.write("swap.sh", f"echo second > {image}")
    project.manifest({"id": "a", "command": "true"}, {"id": "swap", "command": "sh swap.sh", "depends_on": ["a"]})
    project.run()
    assert project.collection()["out_of_date"] == {"swap": "the image changed"}
    reuse = {"run_root": "runs/b", "reuse": "runs/evals"}
    assert "Not reused: a, swap (the image changed)" in project.run("-n", **reuse)
    image.write_text("first")
    assert "reusing 1 row of" in project.run("-n", **reuse)


@pytest.mark.slurm
def test_a_row_is_out_of_date_if_its_images_tag_moves_while_it_runs(project):
    with Registry() as registry:
        registry.push("eval", "latest", "first")
        project.pool(container=f"""sh -c 'exec "$@"' docker://{registry.host}/eval""")
        project.manifest({"id": "a", "command": "true"}, project.traced("late", "go", depends_on=["a"]))
        driver = project.start()
        project.await_starts(late=1)
        registry.push("eval", "latest", "second")
        project.open_gate()
        driver.wait()
    assert project.collection()["out_of_date"] == {"late": "the image changed"}
