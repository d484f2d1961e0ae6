// Fetches each URL with $KEY in a header, and prints the protocol.
package main

import (
	"fmt"
	"net/http"
	"os"
)

func main() {
	for _, url := range os.Args[1:] {
		request, _ := http.NewRequest("GET", url, nil)
		request.Header.Set("X-Key", os.Getenv("KEY"))
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			panic(err)
		}
		fmt.Println(response.Proto)
	}
}
