// Both ends of the benchmarks' traffic. A client checks every reply, and exits 1 at a wrong one.
//
//	load serve ADDRESS | stdio
//	load calls | requests | refusals | tunnels | bulk [FLAGS]
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"net/url"
	"os"
	"sort"
	"strings"
	"sync"
	"time"
)

func must(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// Says "ready" once every client has done one piece of work, and prints JSON at the end.
func measure(clients int, span time.Duration, newClient func() client) {
	time.AfterFunc(span+2*time.Minute, func() { must(fmt.Errorf("a reply never came")) })
	var ready, done sync.WaitGroup
	var start time.Time
	began, each := make(chan struct{}), make([][]float64, clients)
	ready.Add(clients)
	done.Add(clients)
	for number := range each {
		go func(number int) {
			defer done.Done()
			work := newClient()
			work("first")
			ready.Done()
			for <-began; time.Since(start) < span; {
				asked := time.Now()
				work(fmt.Sprintf("%d-%d.", number, len(each[number])))
				each[number] = append(each[number], time.Since(asked).Seconds()*1000)
			}
		}(number)
	}
	ready.Wait()
	fmt.Println("ready")
	start = time.Now()
	close(began)
	done.Wait()
	var all []float64
	seconds := time.Since(start).Seconds()
	for _, times := range each {
		all = append(all, times...)
	}
	sort.Float64s(all)
	rate := float64(len(all)) / seconds
	must(json.NewEncoder(os.Stdout).Encode(map[string]float64{
		"per_second": rate, "median_ms": all[len(all)/2], "bulk_mb_per_second": rate * bulkBytes / 1e6,
	}))
}

func main() {
	target := flag.String("url", os.Getenv("REDOUBT_MCP_URL"), "where the work is done")
	proxy := flag.String("proxy", strings.TrimPrefix(os.Getenv("http_proxy"), "http://"), "HOST:PORT")
	header := flag.String("header", "", "one more, for the first hop")
	tool := flag.String("tool", "bench__echo", "its name at the first hop")
	clients := flag.Int("clients", 32, "how many at once")
	span := flag.Duration("for", 2*time.Second, "how long")
	must(flag.CommandLine.Parse(os.Args[2:]))
	to, err := url.Parse(*target)
	must(err)
	if *header != "" {
		*header += "\r\n"
	}
	switch os.Args[1] {
	case "serve":
		serveHTTP(flag.Arg(0))
	case "stdio":
		serveStdio()
	default:
		measure(*clients, *span, map[string]func() client{
			"calls":    func() client { return caller(to, *tool, *header) },
			"requests": func() client { return requester(to, *proxy, *header, false) },
			"refusals": func() client { return requester(to, *proxy, *header, true) },
			"tunnels":  func() client { return tunneller(to, *proxy, *header) },
			"bulk":     func() client { return downloader(to, *proxy, *header) },
		}[os.Args[1]])
	}
}
