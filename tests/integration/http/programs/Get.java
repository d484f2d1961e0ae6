import java.net.URI;
import java.net.http.*;

/** Fetches each URL with $KEY in a header, and prints the protocol and the body. */
public class Get {
    public static void main(String[] urls) throws Exception {
        var client = HttpClient.newHttpClient();
        for (var url : urls) {
            var request = HttpRequest.newBuilder(URI.create(url)).header("X-Key", System.getenv("KEY"));
            var response = client.send(request.build(), HttpResponse.BodyHandlers.ofString());
            System.out.println(response.version() + " " + response.body());
        }
    }
}
