"""Runs a command where `process_vm_readv` and `process_vm_writev` are denied, as a container's seccomp may."""

import ctypes
import errno
import os
import sys

ALLOW, ERRNO, DENY = 0x7FFF0000, 0x00050000, "process_vm_readv process_vm_writev"

if __name__ == "__main__":
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
    for name in DENY.split():
        call = seccomp.seccomp_syscall_resolve_name(name.encode())
        assert seccomp.seccomp_rule_add(rules, ERRNO | errno.EPERM, call, 0) == 0
    assert seccomp.seccomp_load(rules) == 0
    os.execvp(sys.argv[1], sys.argv[1:])
