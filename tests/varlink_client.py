"""varlink_client.py PROGRAMS: checks the control socket with the protocol's reference client.

That client knows only what the daemon tells it. `./dev test` installs it, and runs this as root.
"""

import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import unittest

import varlink
from varlink import scanner

PROGRAMS = sys.argv.pop(1)
CONTROL, SERVICE = "org.hugepaged.Control", "org.varlink.service"
PLAIN_TYPES = {bool: (bool,), int: (int,), float: (int, float), str: (str,)}


def mismatches(interface, declared, value, path):
    """The client drops what is not declared and converts the rest, so replies are checked as sent."""
    if isinstance(declared, scanner._Maybe):
        return [] if value is None else mismatches(interface, declared.element_type, value, path)
    if isinstance(declared, scanner._CustomType):
        return mismatches(interface, interface.members[declared.name].type, value, path)
    if isinstance(declared, scanner._Struct) and isinstance(value, dict):
        parts = [(kind, value.get(name), name) for name, kind in declared.fields.items()]
        undeclared = [f"{path}.{name}" for name in value.keys() - declared.fields.keys()]
    elif isinstance(declared, scanner._Array) and isinstance(value, list):
        parts, undeclared = [(declared.element_type, item, "[]") for item in value], []
    elif isinstance(declared, scanner._Dict) and isinstance(value, dict):
        parts, undeclared = [(declared.element_type, item, "[]") for item in value.values()], []
    else:
        return [] if type(value) in PLAIN_TYPES.get(type(declared), ()) else [f"{path} = {value}"]
    return undeclared + [it for kind, item, name in parts for it in mismatches(interface, kind, item, f"{path}.{name}")]


class Socket(unittest.TestCase):
    def start(self, program, *arguments, **options):
        child = subprocess.Popen([f"{PROGRAMS}/{program}", *arguments], **options)
        self.addCleanup(child.communicate)
        self.addCleanup(child.terminate)
        return child

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.05)

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        os.chmod(folder.name, 0o755)
        self.path, self.config = f"{folder.name}/socket", f"{folder.name}/test.toml"
        open(self.config, "w").close()
        workload = self.start("hugepaged-workload", "random", "--size=16M", "--seconds=120", stdout=subprocess.PIPE)
        workload.stdout.readline()
        self.pid, self.subject = workload.pid, {"pid": workload.pid}
        self.start("hugepaged", "--quiet", f"--socket={self.path}", f"--config={self.config}", f"--pid={self.pid}")
        self.wait_until(lambda: os.path.exists(self.path))
        self.client, self.called = varlink.Client(f"unix:{self.path}"), set()
        self.control = self.open(CONTROL)
        self.wait_until(lambda: self.control.GetStatus()["promoted_bytes"] >= 14 << 20)

    def open(self, name):
        """A connection whose every reply and error must fit the description."""
        connection = self.client.open(name)
        self.addCleanup(connection.close)
        send, receive, calls = connection._send_message, connection._next_varlink_message, []

        def checked_send(message):
            calls.append(json.loads(message)["method"].rsplit(".")[-1])
            self.called.add(calls[-1])
            send(message)

        def checked_receive():
            try:
                reply, continues = receive()
            except varlink.VarlinkError as error:
                owner, _, kind = error.error().rpartition(".")
                self.assert_fits(owner, lambda it: it.members[kind].type, error.parameters())
                raise
            self.assert_fits(name, lambda it: it.get_method(calls[-1]).out_type, reply)
            return reply, continues

        connection._send_message, connection._next_varlink_message = checked_send, checked_receive
        return connection

    def assert_fits(self, name, type_in, value):
        interface = self.client.get_interface(name)
        self.assertEqual(mismatches(interface, type_in(interface), value, name), [])

    def refusal(self, call, *arguments, **parameters):
        with self.assertRaises(varlink.VarlinkError) as caught:
            call(*arguments, **parameters)
        return caught.exception.error(), caught.exception.parameters()

    def exchange(self, *calls):
        """Sends calls that the client would not, all in one write, and returns every reply."""
        with socket.socket(socket.AF_UNIX) as stream:
            stream.settimeout(60)
            stream.connect(self.path)
            stream.sendall(b"".join(json.dumps(call).encode() + b"\0" for call in calls))
            stream.shutdown(socket.SHUT_WR)
            with stream.makefile("rb") as replies:
                return [json.loads(reply) for reply in replies.read().split(b"\0")[:-1]]

    def test_both_interfaces_are_listed_and_described(self):
        service = self.open(SERVICE)
        self.assertEqual(service.GetInfo()["interfaces"], [SERVICE, CONTROL])
        ours, theirs = {}, self.client.get_interface(SERVICE)
        for name in (SERVICE, CONTROL):
            ours[name] = varlink.Interface(service.GetInterfaceDescription(name)["description"])
            self.assertEqual(ours[name].name, name)
        self.assertLessEqual(theirs.members.keys(), ours[SERVICE].members.keys())
        self.assertEqual(
            self.refusal(service.GetInterfaceDescription, "org.example"),
            (f"{SERVICE}.InterfaceNotFound", {"interface": "org.example"}),
        )

    def test_every_method_answers_as_it_is_described(self):
        control, subject = self.control, self.subject
        self.assertEqual([it["pid"] for it in control.ListProcesses()["processes"]], [self.pid])
        self.assertTrue(control.Appraise()["processes"])
        self.assertIn("huge", [it["state"] for it in control.Explain(subject, True)["regions"]])
        self.assertEqual(len(control.GetLog(pid=self.pid, limit=1)["actions"]), 1)
        self.assertIn("hugepaged_healthy 1", control.GetMetrics()["text"])
        self.assertTrue(control.GetPhysicalMemory()["gigabytes"])
        self.assertIn("reloaded", control.Reload()["message"])
        control.Pause(60.5)
        self.assertTrue(control.GetStatus()["paused"])
        control.Resume()
        self.assertEqual(control.Reclaim(subject)["freed_bytes"], 0)
        self.assertEqual(control.Demote(subject, 4 << 20)["changed_bytes"], 4 << 20)
        self.assertGreaterEqual(list(control.Promote(subject, _more=True))[-1]["changed_bytes"], 4 << 20)
        self.assertTrue(control.Compact(dry_run=True)["dry_run"])

        trial = self.open(CONTROL).StartTrial(subject, _more=True)
        self.assertEqual(next(trial)["pids"], [self.pid])
        self.assertEqual(control.SwitchTrial(False)["pids"], [self.pid])
        control.EndTrial()

        recording = self.open(CONTROL).Record(1 << 20, _more=True)
        pieces = [next(recording)]
        control.StopRecording()
        pieces += recording
        self.assertEqual([bool(it.get("ending")) for it in pieces], [False] * (len(pieces) - 1) + [True])
        with open(f"{self.path}.rec", "wb") as file:
            file.writelines(base64.b64decode(it["base64"]) for it in pieces)
        subprocess.run([f"{PROGRAMS}/hugepagectl", "replay", file.name], check=True, capture_output=True)

        members = self.client.get_interface(CONTROL).members
        self.assertEqual(self.called, {name for name, it in members.items() if isinstance(it, scanner._Method)})

    def test_errors_are_as_they_are_described(self):
        control = self.control
        self.assertEqual(self.refusal(control.Explain, {"pid": 1})[0], f"{CONTROL}.NoSuchProcess")
        self.assertEqual(self.refusal(control.Explain), (f"{SERVICE}.InvalidParameter", {"parameter": "subject"}))
        with open(self.config, "w") as file:
            file.write("\n[no such")
        error, parameters = self.refusal(control.Reload)
        self.assertEqual((error, parameters["line"]), (f"{CONTROL}.ConfigRefused", 2))
        os.seteuid(65534)
        try:
            self.assertEqual(self.refusal(self.open(CONTROL).Pause)[0], f"{CONTROL}.Denied")
        finally:
            os.seteuid(0)

    def test_the_protocols_own_errors_leave_the_connection_open(self):
        record = {"method": f"{CONTROL}.Record", "parameters": {"max_bytes": 1 << 20}}
        cases = [
            ({"method": "org.example.Ping"}, "InterfaceNotFound", {"interface": "org.example"}),
            ({"method": f"{CONTROL}.Ping"}, "MethodNotFound", {"method": f"{CONTROL}.Ping"}),
            ({"method": f"{SERVICE}.Ping"}, "MethodNotFound", {"method": f"{SERVICE}.Ping"}),
            ({**record, "parameters": {"max_bytes": "1"}}, "InvalidParameter", {"parameter": "max_bytes"}),
            ({"method": f"{CONTROL}.GetStatus", "upgrade": True}, "InvalidParameter", {"parameter": "upgrade"}),
            (record, "ExpectedMore", {}),
            ({"method": f"{CONTROL}.StartTrial", "parameters": {"subject": self.subject}}, "ExpectedMore", {}),
        ]
        replies = self.exchange(*(call for call, _, _ in cases))
        self.assertEqual(
            [(reply["error"], reply.get("parameters", {})) for reply in replies],
            [(f"{SERVICE}.{error}", parameters) for _, error, parameters in cases],
        )

    def test_a_oneway_call_gets_no_reply_and_starts_no_stream(self):
        self.control.Pause(_oneway=True)
        self.assertTrue(self.control.GetStatus()["paused"])
        record = {"method": f"{CONTROL}.Record", "parameters": {"max_bytes": 1 << 20}, "more": True}
        calls = [{**call, "oneway": True} for call in (record, {"method": "org.example.Ping"})]
        [reply] = self.exchange(*calls, {"method": f"{CONTROL}.StopRecording"})
        self.assertEqual(reply["parameters"], {"message": "no client is recording"})

    def test_a_method_with_one_reply_takes_more_too(self):
        self.assertEqual(len(list(self.control.GetStatus(_more=True))), 1)


if __name__ == "__main__":
    unittest.main()
