# The Makefile includes this.
C_SHIPPED := hosts/d4r_hosts/c/d4r.c $(wildcard examples/c/*.c)

.PHONY: lint-c
lint-c: .tools/env
	.tools/bin/clang-format --dry-run --Werror \
		hosts/d4r_hosts/c/*.[ch] examples/c/*.[ch] tests/c_driver/*.[ch] benchmarks/*.c
	.tools/bin/clang-tidy --quiet $(C_SHIPPED) -- -std=c99 -Ihosts/d4r_hosts/c -isystem .tools/include
