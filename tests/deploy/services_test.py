"""The systemd units and the Slurm script, whose command lines run without their managers."""

import re
import shlex
import shutil

from containers import DEPLOY, ContainerTest
from fixture import TOWLINE, lines


class ServicesTest(ContainerTest):
    def test_systemd_accepts_the_units(self):
        for unit in (DEPLOY / "systemd").iterdir():
            # It looks for the program too.
            text = unit.read_text().replace("ExecStart=towline", f"ExecStart={TOWLINE}")
            (self.home / unit.name).write_text(text)
            verify = self.finish(self.spawn(["systemd-analyze", "verify", self.home / unit.name]))
            self.assertNotIn(unit.name, verify.err)

    def start_unit(self, name):
        text = (DEPLOY / "systemd" / name).read_text()
        values = {"%S": self.home, "%H": "box", "$FLAGS": "", "0.0.0.0": "10.200.0.3"}
        values["${CREDENTIALS_DIRECTORY}"] = self.home / "towline/credentials"
        for word, value in values.items():
            text = text.replace(word, str(value))
        env = dict(re.findall(r"^Environment=(\w+)=(.*)", text, re.M))
        return self.spawn(shlex.split(re.search(r"^ExecStart=(.*)", text, re.M)[1]), env=env)

    def test_the_units_and_the_slurm_script_make_a_pool(self):
        coordinator = self.start_unit("towline-coordinator.service")
        self.until(lambda: "listening" in coordinator.out, coordinator)
        unit = self.start_unit("towline-worker.service")
        shutil.copy(self.home / "towline/credentials/worker.join", self.home)
        script = ["bash", DEPLOY / "slurm/workers.sbatch", "worker.join", "--label=site=hpc"]
        job = self.spawn(script, env={"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "3"})

        self.use(self.home / "towline/credentials/client.join", "10.200.0.3:7420")
        self.towline("workers", "--wait=2")
        self.assertEqual(set(self.workers()), {"box", "slurm-7"})
        self.assertEqual(self.workers()["slurm-7"]["slots"], 3)
        mapped = self.towline("map", "--require=site=hpc", "--", "echo", stdin=lines(range(9)))
        self.assertEqual(mapped.out, lines(range(9)))
        for process in (job, unit, coordinator):
            process.terminate()
            self.finish(process)
