// The twin suite's program for Go's runtime. tests/src/harness/twin.rs has the phases.
package main

import (
	"bufio"
	"fmt"
	"math/rand"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"sync"
	"syscall"
	"time"
)

const recordBytes = 64 << 10

type record [][]byte

var (
	lock    sync.Mutex
	records []record
	sum     byte
)

func fill(object []byte, value byte) []byte {
	object[0] = value
	for done := 1; done < len(object); done *= 2 {
		copy(object[done:], object[:done])
	}
	return object
}

func newRecord(random *rand.Rand) record {
	size := 512 << random.Intn(5)
	objects := make(record, recordBytes/size)
	for i := range objects {
		objects[i] = fill(make([]byte, size), 1)
	}
	return objects
}

func keepReading() {
	for {
		lock.Lock()
		for _, objects := range records {
			for _, object := range objects {
				for at := 0; at < len(object); at += 4096 {
					sum += object[at]
				}
			}
		}
		lock.Unlock()
		time.Sleep(100 * time.Millisecond)
	}
}

// The child has no runtime, so it only makes system calls.
func fork() int {
	pid, _, errno := syscall.RawSyscall(syscall.SYS_FORK, 0, 0, 0)
	if errno != 0 {
		panic(errno)
	}
	for pid == 0 {
		syscall.RawSyscall(syscall.SYS_PRCTL, syscall.PR_SET_PDEATHSIG, uintptr(syscall.SIGKILL), 0)
		syscall.RawSyscall(syscall.SYS_PAUSE, 0, 0, 0)
	}
	return int(pid)
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func main() {
	// The child dies with the thread that forked it.
	runtime.LockOSThread()
	count, err := strconv.Atoi(os.Args[1])
	check(err)
	go keepReading()
	random, child := rand.New(rand.NewSource(1)), 0
	fmt.Println(0)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		lock.Lock()
		switch lines.Text() {
		case "grow":
			for len(records) < count {
				records = append(records, newRecord(random))
			}
		case "churn":
			for i := 0; i < count; i++ {
				records[random.Intn(count)] = newRecord(random)
			}
		case "fork":
			child = fork()
			for i := 0; i < count; i += 4 {
				for _, object := range records[i] {
					fill(object, 2)
				}
			}
		case "reap":
			check(syscall.Kill(child, syscall.SIGKILL))
			_, err := syscall.Wait4(child, nil, 0, nil)
			check(err)
			child = 0
		case "shrink":
			for i := range records {
				if random.Intn(8) != 0 {
					records[i] = nil
				}
			}
			debug.FreeOSMemory()
		case "regrow":
			for i := 0; i < count*3/8; i++ {
				records = append(records, record{fill(make([]byte, 4*recordBytes), 3)})
			}
		default:
			panic("no phase is called " + lines.Text())
		}
		lock.Unlock()
		fmt.Println(child)
	}
}
