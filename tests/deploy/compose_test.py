"""Follows docs/production.md from its own text, with docker-compose on podman's socket."""

import shutil

from containers import DEPLOY, ContainerTest, block
from fixture import lines


class ComposeTest(ContainerTest):
    def setUp(self):
        super().setUp()
        shutil.copytree(DEPLOY / "compose", self.home / "deploy/compose")
        self.folder = self.home / "deploy/compose"
        socket = self.home / "podman.sock"
        self.env["DOCKER_HOST"] = f"unix://{socket}"
        self.spawn(["podman", "system", "service", "--time=0", self.env["DOCKER_HOST"]])
        self.until(socket.exists)

    def follow(self, containing, cwd=None, **env):
        script = block("production.md", containing).replace("docker compose", "docker-compose")
        return self.shell(script, cwd=cwd or self.folder, env=env)

    def project(self, name):
        self.addCleanup(self.call, "docker-compose", "-p", name, "down", "--volumes", "--timeout=0")

    def containers(self, project, service):
        return self.podman("ps", "--quiet", f"--filter=name={project}-{service}").split()

    def test_a_secured_pool_of_twenty(self):
        self.call("docker-compose", "config", "--quiet", cwd=self.folder)
        self.project("towline")
        self.follow("worker=20", cwd=self.home)
        self.assertIn("hello from", self.follow("--wait 20"))

        self.use(self.folder / "client.join", "127.0.0.1:7420")
        self.assertEqual([worker["slots"] for worker in self.workers().values()], [1] * 20)
        self.podman("healthcheck", "run", "towline-worker-1")
        self.towline("workers", env={"TOWLINE_JOIN": ""}, status=3, says="TLS")
        # A task finds no more than the workers' own join file.
        listing = self.towline("map", "--", "ls", stdin="/etc/towline\n").out
        self.assertEqual(listing, "worker.join\n")

        metrics = self.follow("/metrics")
        self.assertRegex(metrics, r'towline_workers\{.*state="active".*\} 20')
        self.assertEqual(self.get("127.0.0.1", "/")[0], 401)
        self.assertEqual(self.get("127.0.0.1", "/", self.folder / "read-only.join")[0], 200)

        # The state and the credentials outlast the container.
        self.call("docker-compose", "up", "-d", "--force-recreate", "coordinator", cwd=self.folder)
        self.towline("workers", "--wait=20")
        self.assertEqual(self.group("hello")["succeeded"], 100)

    def test_a_standby_survives_the_loss_of_a_machine(self):
        self.follow("towline credentials")
        self.env["TOWLINE_STORE"] = self.database(5432)
        # The page's settings are for the machine that it runs on, and the test is both.
        up = block("production.md", "standby.yaml").replace("docker compose", "docker-compose")
        up = "\n".join(line for line in up.splitlines() if "TOWLINE_STORE=" not in line)
        up = up.replace("sudo ", "")
        for number in (1, 2):
            self.project(f"head{number}")
            # Unlike two machines, the networks that Compose makes cannot reach each other.
            labels = {"project": f"head{number}", "network": "default"}
            flags = [f"--label=com.docker.compose.{key}={value}" for key, value in labels.items()]
            self.podman("network", "create", *flags, f"head{number}_default")
            script = up.replace("10.200.0.1", f"10.200.0.{number}").replace("worker=10", "worker=1")
            self.shell(script, cwd=self.folder, env={"COMPOSE_PROJECT_NAME": f"head{number}"})
            self.until(lambda: self.get("10.200.0.1", "/readyz")[0] == 200)
        self.use(self.folder / "client.join", "10.200.0.1:7420,10.200.0.2:7420")

        lost, kept = self.containers("head1", "worker"), self.containers("head2", "worker")
        job = self.hold(lost + kept, 50)
        self.podman("rm", "--force", "--time=0", *self.containers("head1", "coordinator"), *lost)
        self.release(kept)
        self.assertEqual(self.finish(job).out, lines(range(50)))
        self.assertEqual(self.get("10.200.0.2", "/readyz")[0], 200)
