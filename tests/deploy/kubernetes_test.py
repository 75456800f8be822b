"""Applies the manifests to a real kube-apiserver, and runs their pods as a kubelet would."""

import base64
import json
import os
import re
import shutil
import socket

from containers import DEPLOY, ContainerTest, block
from fixture import lines

TOKEN = "the-administrator"


class KubernetesTest(ContainerTest):
    def setUp(self):
        super().setUp()
        shutil.copytree(DEPLOY / "kubernetes", self.home / "deploy/kubernetes")
        self.start_api_server()
        self.follow("towline credentials")
        self.pod_network = self.network()

    def start_api_server(self):
        etcd, peer, api = (self.reserve_address() for _ in range(3))
        urls = [f"--listen-client-urls=http://{etcd}", f"--advertise-client-urls=http://{etcd}"]
        self.spawn(["etcd", f"--listen-peer-urls=http://{peer}", *urls])
        self.call("openssl", "ecparam", "-genkey", "-noout", "-name", "prime256v1", "-out", "key")
        (self.home / "users").write_text(f"{TOKEN},admin,admin,system:masters\n")
        flags = f"""--etcd-servers=http://{etcd} --cert-dir=certs --token-auth-file=users
            --bind-address=127.0.0.1 --secure-port={api.partition(":")[2]}
            --advertise-address=10.200.0.3 --endpoint-reconciler-type=none
            --service-cluster-ip-range=10.201.0.0/24 --disable-admission-plugins=ServiceAccount
            --service-account-issuer=test --service-account-key-file=key
            --service-account-signing-key-file=key"""
        server = self.spawn(["kube-apiserver", *flags.split()])
        cluster = {"server": f"https://{api}", "certificate-authority": "certs/apiserver.crt"}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": TOKEN}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (self.home / "config").write_text(json.dumps(config))
        self.env["KUBECONFIG"] = str(self.home / "config")

        def listens():
            with socket.socket() as caller:
                return caller.connect_ex(("127.0.0.1", int(api.partition(":")[2]))) == 0

        self.until(listens, server)
        self.until(lambda: self.spawn(["kubectl", "get", "--raw=/readyz"]).wait() == 0, server)

    def follow(self, containing):
        self.shell(block("deploying.md", containing))

    def kubectl(self, *arguments, **options):
        strict = ["--namespace=towline", "--warnings-as-errors"]
        return self.call("kubectl", *strict, *arguments, **options)

    def read(self, name):
        return json.loads(self.kubectl("get", name, "--output=json"))

    def secret(self, name):
        data = self.read(f"secret/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def admit(self, spec, **options):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}
        self.kubectl("create", "--dry-run=server", "-f-", stdin=json.dumps(pod), **options)

    def mount(self, pod, volume, group):
        """Returns a folder that is root's, and open to the pod's group as fsGroup makes it."""
        folder = self.home / f"{pod}-{volume['name']}"
        folder.mkdir()
        os.chown(folder, 0, group)
        folder.chmod(0o2775)
        if secret := volume.get("secret"):
            for name, content in self.secret(secret["secretName"]).items():
                (folder / name).write_text(content)
                (folder / name).chmod(secret["defaultMode"])
        return folder

    def run_pod(self, owner, name):
        """Returns the container once its probes pass. The API server must admit the pod."""
        workload = self.read(owner)["spec"]
        spec = workload["template"]["spec"]
        for claim in workload.get("volumeClaimTemplates", []):
            source = {"persistentVolumeClaim": {"claimName": name}}
            spec["volumes"].append({"name": claim["metadata"]["name"], **source})
        self.admit(spec)

        [container] = spec["containers"]
        who = spec["securityContext"]
        flags = [f"--user={who['runAsUser']}:{who['runAsGroup']}", "--cap-drop=ALL"]
        flags += ["--read-only", "--read-only-tmpfs=false", f"--network={self.pod_network}"]
        if "serviceName" in workload:
            flags.append(f"--network-alias={name}.{workload['serviceName']}")
        if cpus := container["resources"].get("limits", {}).get("cpu"):
            flags.append(f"--cpus={cpus}")
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            folder = self.mount(name, volumes[mount["name"]], who["fsGroup"])
            mode = "ro" if mount.get("readOnly") else "rw"
            flags.append(f"--volume={folder}:{mount['mountPath']}:{mode}")
        env = {entry["name"]: self.value_of(entry, name) for entry in container.get("env", [])}
        flags += [f"--env={key}={value}" for key, value in env.items()]
        args = [re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], word) for word in container["args"]]

        started = self.container(*flags, container["image"], *args)
        for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
            if kind in container:
                self.until(lambda probe=container[kind]: self.passes(started, probe))
        return started

    def value_of(self, variable, pod):
        if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
            return self.secret(reference["name"])[reference["key"]]
        if "valueFrom" in variable:
            return {"metadata.name": pod}[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        return variable["value"]

    def passes(self, container, probe):
        if "exec" in probe:
            return self.spawn(["podman", "exec", container, *probe["exec"]["command"]]).wait() == 0
        self.assertEqual(probe["httpGet"]["scheme"], "HTTPS")
        return self.get(self.ip(container), probe["httpGet"]["path"])[0] == 200

    def ip(self, container):
        template = "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
        return self.podman("inspect", template, container)

    def test_a_coordinator_on_a_volume_with_autoscaled_workers(self):
        self.follow("kustomization.yaml")
        self.kubectl("apply", "--kustomize=pool")
        self.admit({"containers": [{"name": "c", "image": "i"}]}, status=1, says="PodSecurity")
        # The pods run with the images of this test, not those of the page's registry.
        self.kubectl("apply", "--kustomize=deploy/kubernetes/base")
        coordinator = self.run_pod("statefulset/towline", "towline-0")
        worker = self.run_pod("deployment/towline-worker", "towline-worker-a")
        self.use(self.home / "secrets/client.join", f"{self.ip(coordinator)}:7420")
        self.assertEqual(self.workers()["towline-worker-a"]["slots"], 1)

        job = self.hold([worker], 10)
        [metric] = self.read("hpa/towline-worker")["spec"]["metrics"]
        rule = (DEPLOY / "kubernetes/autoscaling/adapter-values.yaml").read_text()
        self.assertIn(f"as: {metric['external']['metric']['name']}}}", rule)
        terms = re.findall(r"([-+(]) ?(towline_\w+)\{", rule)

        def backlog():
            page = self.get(self.ip(coordinator), "/metrics", self.home / "secrets/read-only.join")
            found = dict(re.findall(r'^(\w+)\{.*handler="towline.exec"\} (\d+)', page[1], re.M))
            if not all(name in found for _, name in terms):
                return None
            return sum(int(found[name]) * (-1 if sign == "-" else 1) for sign, name in terms)

        self.until(lambda: backlog() == 10)
        self.release([worker])
        self.assertEqual(self.finish(job).out, lines(range(10)))

    def test_a_standby_on_postgresql_takes_over(self):
        self.env["URL"] = self.database(5433)
        self.follow("towline-store")
        self.kubectl("apply", "--kustomize=deploy/kubernetes/postgresql")
        active = self.run_pod("statefulset/towline", "towline-0")
        self.until(lambda: self.get(self.ip(active), "/readyz")[0] == 200)
        standby = self.run_pod("statefulset/towline", "towline-1")
        worker = self.run_pod("deployment/towline-worker", "towline-worker-a")
        address = f"{self.ip(active)}:7420,{self.ip(standby)}:7420"
        self.use(self.home / "secrets/client.join", address)

        job = self.hold([worker], 10)
        # Its name goes with it, and the name server then gives no answer at all.
        self.podman("kill", active)
        self.release([worker])
        self.assertEqual(self.finish(job).out, lines(range(10)))
