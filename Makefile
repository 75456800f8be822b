PREFIX ?= /usr/local
TOWLINE := bazel-bin/cli/towline

.PHONY: build demo test install deps lint bench

build: deps
	bazel build //cli:towline

demo: build
	@tools/demo.sh $(TOWLINE)

test: deps
	bazel test //...

install: build
	@tools/install.sh $(TOWLINE) "$(DESTDIR)$(PREFIX)"

deps:
	@tools/deps.sh

# make lint FILES="cli common/file.cc" checks only those.
lint:
	@tools/lint.sh $(FILES)

bench: build
	$(TOWLINE) bench
	$(TOWLINE) bench --scale
