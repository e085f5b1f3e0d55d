// Index builds a map with so many entries, and then updates them at random.
package main

import (
	"math/rand"
	"os"
	"strconv"
)

func main() {
	count, err := strconv.Atoi(os.Args[1])
	if err != nil {
		panic(err)
	}
	index := map[int]*[8]int{}
	for key := 0; key < count; key++ {
		index[key] = &[8]int{key, key, key, key}
	}
	for step := 0; step < 4*count; step++ {
		index[rand.Intn(count)][step%8]++
	}
}
