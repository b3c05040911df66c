# The recipes are thin; the work is in e2e/cluster and deploy/release. docs/contributing/local-cluster.md lists
# the variables.

MAKEFLAGS += --no-print-directory
.DEFAULT_GOAL := help
.PHONY: help demo test test-gpu lint unit fuzz e2e e2e-kind soak cluster cluster-update cluster-down image tools
.PHONY: dist test-dist test-all test-slow test-disruptive test-demo test-rest stored
benchmarks := $(addprefix bench-,start allocate scale cli admission notebooks shim decisions)
.PHONY: bench $(benchmarks)

# Make splits paths at spaces, and a recipe would then write outside the clone.
$(if $(word 2,$(CURDIR)),$(error the path $(CURDIR) has a space; move the clone to one that has none))

export CACHE_DIR ?= $(CURDIR)/.cache
export CLUSTER_DIR ?= $(CURDIR)/.cluster
export ALIQUOT_REAL_MPS_CONTROL ?= $(abspath $(CACHE_DIR))/tools/debian/nvidia-cuda-mps/usr/bin/nvidia-cuda-mps-control

IMAGE ?= localhost/aliquot:dev

bin := $(abspath $(CACHE_DIR))/tools/bin
promtool := $(abspath $(CACHE_DIR))/tools/debian/promtool/usr/bin/promtool
release := $(or $(CARGO_TARGET_DIR),target)/release
e2e_tests := cargo test --workspace --test e2e -- --ignored $(E2E_ARGS)
# These are on by default from Kubernetes 1.36.
test_gates := DRAConsumableCapacity=true,DRADeviceBindingConditions=true,DRAResourceClaimDeviceStatus=true
on_test_cluster = MAKEFLAGS= PROFILE=dev API_QPS=2000 FEATURE_GATES=$(test_gates) e2e/cluster/with-cluster
# One cluster serves DeviceTaintRules and the other does not. From 1.35 they have a gate of their own.
rules_gate = $(shell $(or $(KUBERNETES_BIN),$(bin))/kube-apiserver --help 2>/dev/null | grep -o -m 1 DRADeviceTaintRules=true)
test-rest: test_gates := $(test_gates),DRADeviceTaints=true,$(rules_gate)
test-rest: export RUNTIME_CONFIG := resource.k8s.io/v1alpha3=true,resource.k8s.io/v1beta2=true
# These mostly wait, and need a whole cluster meanwhile, so they get one of their own.
disruptive := cluster_faults:: node_faults:: helm:: platform:: restarts:: serving:: managed_memory:: host_drivers::
# These join them, so that both clusters take about as long.
disruptive += convert:: docs:: binding:: mps_faults:: shm:: time_slicing::
# These take longest, and with them `make test` would not end within half an hour on two cores.
slow := soak:: conformance:: from_a_reboot api_server_is_away scheduler_nobody_runs convert::nvidias_classic
slow += whose_plugin_hangs under_a_hung_kubelet ended_without_the_plugin idle_time_outlasts
slow += every_example_runs paused_past_its_lease the_switch_rolls registers_again_keeps however_it_fails
slow += among_200_nodes in_three_siblings seven_namespaces daemons_for_several_gpus while_the_driver_hangs
slow += three_processes_in_two_pods waited_for_is_deleted_by_force mps_mounts::
scripts = $(shell grep -rIlE '^\#(!.*\b(ba)?sh$$| shellcheck shell=)' .ci deploy e2e)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-15s %s\n", $$1, $$2 }' Makefile

demo: ## Show pods sharing GPUs, on a temporary cluster [GPU=real]
	@PROFILE=$(or $(PROFILE),dev) e2e/cluster/with-cluster e2e/demo/$(or $(GPU),simulated)

test: ## Run lint and unit, then e2e on two temporary clusters
	@CLUSTER_DIR=/nonexistent e2e/cluster/preflight
	@$(MAKE) lint
	@$(MAKE) unit
	@$(MAKE) --jobs 2 --keep-going test-disruptive test-rest

test-all: ## Run test, test-slow and e2e-kind
	@$(MAKE) test
	@$(MAKE) test-slow
	@$(MAKE) e2e-kind

test-slow: ## Run the slowest end-to-end tests, which test leaves out
	$(on_test_cluster) $(e2e_tests) $(slow)
	@$(MAKE) test-demo

test-disruptive:
	$(on_test_cluster) $(e2e_tests) $(disruptive) $(addprefix --skip ,$(slow))

# The demo for real GPUs, on a simulated driver that seems to be the host's.
test-demo:
	MAKEFLAGS= PROFILE=dev e2e/simulator/on-host make demo GPU=real

# This one is installed from a release's files.
test-rest:
	MAKEFLAGS= PROFILE=dev e2e/cluster/compile
	PROFILE=dev deploy/release/package $(CACHE_DIR)/dist
	FROM_DIST=$(CACHE_DIR)/dist $(on_test_cluster) $(e2e_tests) $(addprefix --skip ,$(disruptive) $(slow))

lint: tools ## Check formatting, Clippy, the scripts, the workflows, the charts and the alerts
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	@echo shellcheck; $(bin)/shellcheck --external-sources --source-path e2e/cluster $(scripts)
	$(bin)/actionlint -shellcheck $(bin)/shellcheck .github/workflows/*.yaml
	$(bin)/helm lint --quiet --strict deploy/helm/aliquot e2e/simulator/chart
	$(promtool) check rules --lint-fatal deploy/helm/aliquot/files/alerts.yaml
	$(promtool) test rules e2e/monitoring/alerts.yaml

unit: tools ## Run the tests that need no cluster
	cargo build --workspace
	cargo test --workspace

fuzz: tools ## Feed each parser random input for a while [FUZZ_SECONDS=60]
	cargo build --workspace
	FUZZ_SECONDS=$(or $(FUZZ_SECONDS),60) cargo test --workspace --no-fail-fast -- --show-output fuzzed_

e2e: tools ## Run the end-to-end tests against the cluster that KUBECONFIG names
	@test -n "$$KUBECONFIG" || { echo "error: set KUBECONFIG, for instance to $(CLUSTER_DIR)/kubeconfig" >&2; exit 1; }
	$(e2e_tests)

e2e-kind: ## Run the end-to-end tests on a temporary kind cluster, with a Docker of its own
	MAKEFLAGS= PROFILE=dev e2e/cluster/with-kind $(e2e_tests)

test-gpu: ## Check the driver layer and the shim on this machine's first GPU [PYTHON=...]
	@e2e/test-gpu

cluster: ## Start a cluster and leave it running [NODES=2 GPUS=8 MODEL=H100, or GPU=real]
	@e2e/cluster/up
	@echo 'To use it: export KUBECONFIG="$(abspath $(CLUSTER_DIR))/kubeconfig" PATH="$(abspath $(CLUSTER_DIR))/bin:$$PATH"'

cluster-update: ## Rebuild Aliquot and restart it on that cluster
	@e2e/cluster/update

cluster-down: ## Remove that cluster
	@e2e/cluster/down

soak: ## Churn pods under random faults [SOAK_SECONDS=1800 SOAK_SEED=1]
	$(if $(SOAK_SECONDS),,SOAK_SECONDS=1800 SOAK_CLAIMS=2000 SOAK_FAULTS=200) PROFILE=$(or $(PROFILE),dev) API_QPS=2000 \
	  e2e/cluster/with-cluster $(e2e_tests) --nocapture soak::

bench: ## Run every benchmark; it fails if any figure misses its limit
	@$(MAKE) --jobs 1 --keep-going $(benchmarks)

bench-start: ## Compare the start and teardown of pods with and without a GPU claim
	@PROFILE=release KUBELET_GATES= e2e/cluster/with-cluster $(release)/aliquot-bench start $(BENCH_ARGS)

bench-admission: ## Time the admission of pods with GPU limits, beside those without
	@PROFILE=release e2e/cluster/with-cluster $(release)/aliquot-bench admission $(BENCH_ARGS)

bench-notebooks: ## Count the notebooks that one GPU serves with elastic shares, and time a resize
	@PROFILE=release NODES=1 GPUS=1 e2e/cluster/with-cluster $(release)/aliquot-bench notebooks $(BENCH_ARGS)

bench-shim: tools ## Measure what the shim adds to a launch, an allocation and a start
	cargo test -p aliquot-shim --test shim -- --ignored --nocapture --test-threads 1 bench::

bench-allocate: ## Compare pods bound per second with kube-scheduler's own allocator
	@PROFILE=release e2e/bench-controller allocate $(BENCH_ARGS)

bench-scale: ## Measure the controller's memory, preemption and failover at 500 and 5,000 nodes
	@PROFILE=release e2e/bench-controller scale $(BENCH_ARGS)

bench-cli: ## Time each command of kubectl aliquot at 100 and 1,000 nodes
	@PROFILE=release e2e/bench-controller cli $(BENCH_ARGS)

bench-decisions: ## Time the allocator's decisions at 500 and 5,000 nodes
	cargo bench -p aliquot-allocator

stored: ## Add what this release stores to e2e/stored
	@PROFILE=dev NODES=1 GPUS=9 e2e/cluster/with-cluster $(or $(CARGO_TARGET_DIR),target)/debug/aliquot-stored

image: ## Build the image for a real cluster [IMAGE=registry/name:tag]
	@deploy/release/image $(IMAGE)

dist: ## Build a release in dist/: the image, the chart and the kubectl plugin
	@e2e/cluster/compile
	@rm -rf dist
	@deploy/release/package dist

test-dist: ## Install from dist/ on a temporary cluster, and run an example
	@FROM_DIST=dist e2e/cluster/with-cluster e2e/test-dist

tools: ## Fetch the pinned tools; the other targets do so as needed
	@e2e/cluster/tools/fetch
