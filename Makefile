PREFIX ?= /usr/local
TOWLINE := bazel-bin/cli/towline
PYTHON := /usr/bin/python3

.PHONY: build demo test test-interop test-dist test-conda test-current test-web test-proxies test-s3 test-deploy image install dist deps lint bench

build: deps
	bazel build //cli:towline

demo: build
	@tools/demo.sh $(TOWLINE)

test:
	@tools/deps.sh test
	bazel test //...

# Clients and workers in C++, Python, Node.js and Go, each against all.
test-interop:
	@tools/deps.sh interop
	bazel build //cli:towline //tests/interop:peer
	examples/go/go.sh build -o .build/go/
	@tools/suites.sh $(PYTHON) tests/interop/languages_test.py

# The packages, and all the ways to install from the git URL of this checkout's last commit.
test-dist: dist
	@tools/suites.sh $(PYTHON) $(wildcard tests/dist/*_test.py)

# The dashboard in Chromium, and the metrics in promtool.
test-web: build
	@folder=$$(tools/deps.sh web) && \
		PROMTOOL="$$folder/promtool" tools/suites.sh $(PYTHON) tests/e2e/dashboard_test.py

# Clients and workers behind nginx, and the coordinator's store behind PgBouncer.
test-proxies: build
	@folder=$$(tools/deps.sh proxies) && \
		PATH="$$folder:$$PATH" tools/suites.sh $(PYTHON) $(wildcard tests/proxies/*_test.py)

# Blobs in a real S3 server, SeaweedFS. It needs root or sudo.
test-s3: build
	@folder=$$(tools/deps.sh s3) && tests/blobs/run_s3.sh "$$folder"

# The Python package's tests on conda-forge's current grpcio and protobuf, but for the one that
# waits a minute. Those that name pyarrow run once more, with it.
test-conda: deps
	bazel build //tests/python:all
	@folder=$$(tools/deps.sh python) && tools/suites.sh "$$folder/python" \
		$(filter-out %/gil_test.py,$(wildcard tests/python/*_test.py))
	@folder=$$(tools/deps.sh arrow) && \
		tools/suites.sh "$$folder/python" $$(grep -l pyarrow tests/python/*_test.py)

# Compiles everything against conda-forge's current C++ libraries, and runs the tests, or only TESTS.
TESTS ?= //...
test-current:
	@prefix=$$(tools/deps.sh current) && export TOWLINE_DEPS_PREFIX="$$prefix" && \
		bazel build --config=current //... && bazel test --config=current $(TESTS)

# The images, Compose, Kubernetes, systemd and Slurm. It needs root or sudo.
test-deploy: build
	@folder=$$(tools/deps.sh deploy) && tests/deploy/run.sh "$$folder"

# make image BASE=YOUR_IMAGE also builds that image with a worker in it.
IMAGE ?= towline
image: build
	@tools/deps.sh image
	deploy/image/build.sh $(TOWLINE) $(IMAGE) $(BASE)

dist: build
	@tools/deps.sh dist
	rm -f dist/towline[-_]*
	tools/package/dist.sh $(TOWLINE) dist
	TOWLINE_PREBUILT=$(TOWLINE) $(PYTHON) -m hatchling build --target wheel --directory dist

install: deps
	bazel build //cli:towline //tools/package:towline
	@tools/install.sh $(TOWLINE) "$(DESTDIR)$(PREFIX)"
	@tools/package/install_library.sh $(TOWLINE) "$(DESTDIR)$(PREFIX)"

deps:
	@tools/deps.sh

# make lint FILES="cli common/file.cc" checks only those.
lint:
	@tools/lint.sh $(FILES)

# make bench BENCH="map python" runs only those parts. See bench/run.py --help.
bench: build
	python/stubs.sh
	@peers=$$(tools/deps.sh bench) && \
		bench/run.py --python "$$peers/python" --chart docs/performance.svg $(BENCH)
